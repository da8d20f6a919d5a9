package auth

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestVerifySessionRejectsExpiredAndModifiedCookies(t *testing.T) {
	accounts, err := NewAccounts("")
	require.NoError(t, err)
	require.NoError(t, accounts.AddUser(Principal{Name: "ann", Role: Viewer}, "one password"))
	require.NoError(t, accounts.AddUser(Principal{Name: "bo", Role: Admin}, "one password"))
	now := time.Now()
	expiry := now.Add(SessionTTL)
	_, cookie, err := accounts.Login("ann", "one password", now)
	require.NoError(t, err)
	for _, test := range []struct {
		name, cookie string
		now          time.Time
		isValid      bool
	}{
		{"before expiry", cookie, expiry.Add(-time.Second), true},
		{"at expiry", cookie, expiry, false},
		{"modified expiry", strings.Replace(cookie, fmt.Sprint(expiry.Unix()), fmt.Sprint(expiry.Unix()+1), 1), now, false},
		{"modified name", strings.Replace(cookie, fmt.Sprintf("%x", "ann"), fmt.Sprintf("%x", "bo"), 1), now, false},
		{"empty", "", now, false},
	} {
		_, isValid := accounts.VerifySession(test.cookie, test.now)
		require.Equal(t, test.isValid, isValid, test.name)
	}
}
