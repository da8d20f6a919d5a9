package mysql

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
)

func TestParseAddressListsHostsInOrder(t *testing.T) {
	address, err := ParseAddress("mysql://u:p%40ss@db1/shop?failover=db2:3307,[::1]")
	require.NoError(t, err)
	assert.Equal(t, []string{"db1:3306", "db2:3307", "[::1]:3306"}, address.Hosts)
	assert.Equal(t, []string{"u", "p@ss", "shop"}, []string{address.User, address.Password, address.schema})
}

func TestParseAddressErrorOmitsPassword(t *testing.T) {
	for url, expected := range map[config.Secret]string{
		"u:hunter@tcp(db:3306)/shop":                  "must have the form",
		"mysql://u:hun/ter@db":                        "percent-encoded",
		"mysql://u:p@hunter/2@db":                     "percent-encoded",
		"mysql://u:p@hunter#2@db":                     "percent-encoded",
		"mysql://u:hunter@db?ssl=true":                "unknown option",
		"mysql://u:hunter@db?tls=yes":                 "verify, required, preferred or off",
		"mysql://u:hunter@db?tls=verify;ca=ca.pem":    "joined by &",
		"mysql://u:hunter@db?tls=required&ca=ca.pem":  "only with tls=verify",
		"mysql://u:hunter@db?ca=/no/such/file":        "ca, cert or key option",
		"mysql://u:hunter@db?failover=a&failover=b":   "given once",
		"mysql://u:hunter@db?failover=mysql://u@db2/": "host:port",
	} {
		_, err := ParseAddress(url)
		require.ErrorContains(t, err, expected, url)
		assert.NotContains(t, err.Error(), "hunter")
	}
}
