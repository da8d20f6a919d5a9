package auth

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRequireOwnership(t *testing.T) {
	for _, test := range []struct {
		role                Role
		team, expectedError string
	}{
		{Admin, "billing", ""},
		{Admin, "", ""},
		{Member, "payments", ""},
		{Member, "billing", "case a belongs to team billing, and ann is a member of payments"},
		{Member, "", "only an admin may change it"},
		{Viewer, "payments", "requires the role member; ann has the role viewer"},
	} {
		err := Principal{Name: "ann", Role: test.role, Teams: []string{"payments"}}.RequireOwnership(test.team, "case a")
		if test.expectedError == "" {
			require.NoError(t, err, test)
		} else {
			require.ErrorIs(t, err, ErrForbidden, test)
			require.ErrorContains(t, err, test.expectedError)
		}
	}
}

func TestGetRecordedNameUsesClaimedNameOnlyWithoutAccounts(t *testing.T) {
	for _, test := range []struct {
		principal             Principal
		claimedName, expected string
	}{
		{Principal{Name: "ann", Authenticated: true}, "bo", "ann"},
		{Principal{Name: UnauthenticatedName}, "bo", UnauthenticatedName},
		{Principal{Name: "root"}, "bo", "bo"},
		{Principal{Name: "root"}, "", "root"},
	} {
		require.Equal(t, test.expected, test.principal.GetRecordedName(test.claimedName), test)
	}
}
