package config

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"tallygate/internal/auth"
)

// Console is the HTTP server of a process.
type Console struct {
	// Listen is the address of the web pages, API, metrics and probes. `run --listen` overrides it.
	Listen string `yaml:"listen" default:"127.0.0.1:8080"`
	// URL is the console's external address, for the links in notifications. The default is `listen` over HTTP.
	URL string `yaml:"url"`
	// Users are the accounts that log in with a password.
	Users []*User `yaml:"users"`
	// Tokens are the accounts of programs.
	Tokens []*Token `yaml:"tokens"`
	// SessionKey signs session cookies, so that they are valid in every process and after a restart; at least 16
	// characters. The default is random at each start.
	SessionKey Secret `yaml:"session_key"`
}

func (c *Console) HasAccounts() bool { return len(c.Users)+len(c.Tokens) > 0 }

// Account has the settings that users and tokens share.
type Account struct {
	Named
	// Role determines the account's permissions.
	Role auth.Role `yaml:"role" default:"viewer" enum:"viewer,member,admin"`
	// Teams lists the teams that a member acts for. Required with `role: member`.
	Teams []string `yaml:"teams"`
}

// User is an account that logs in with a password, which may be given as a bcrypt hash.
type User struct {
	Account
	// Password is at least 8 characters, or a bcrypt hash such as `htpasswd -nB` prints. Required.
	Password Secret `yaml:"password"`
}

// Token is an account that authenticates with a bearer token.
type Token struct {
	Account
	// Token is at least 16 characters, sent as `Authorization: Bearer TOKEN`. Required.
	Token Secret `yaml:"token"`
}

func (t *Topology) validateConsole(cursor Cursor) {
	validateAddress(cursor.Descend("listen"), t.Console.Listen)
	for _, user := range t.Console.Users {
		t.validateAccount(cursor.Descend("users", user.Name), user.Account, "password", user.Password)
	}
	for _, token := range t.Console.Tokens {
		t.validateAccount(cursor.Descend("tokens", token.Name), token.Account, "token", token.Token)
		if slices.Contains(ListNames(t.Console.Users), token.Name) {
			cursor.Descend("tokens", token.Name).Errorf("a user has this name too, and changes are recorded by name")
		}
	}
}

func (t *Topology) validateAccount(cursor Cursor, a Account, key string, secret Secret) {
	if secret == "" {
		cursor.Errorf("%s is missing", key)
	}
	if (a.Role == auth.Member) != (len(a.Teams) > 0) {
		cursor.Descend("teams").Errorf("teams is required with role: member, and not allowed with any other role")
	}
	for i, team := range a.Teams {
		cursor := cursor.Descend("teams", strconv.Itoa(i))
		if team == "" {
			cursor.Errorf("the name is empty")
		} else {
			t.resolveTeam(cursor, team)
		}
	}
}

// BuildLink returns the external URL of a console path.
func (c Console) BuildLink(path string) string {
	return strings.TrimSuffix(cmp.Or(c.URL, "http://"+c.Listen), "/") + path
}
