// Package auth has the principals, roles, accounts and sessions of the API.
package auth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"slices"
	"strings"
)

// Role is a privilege level. Each role includes the privileges of the roles that precede it in Roles.
type Role string

// The roles. Anyone is the role of an anonymous caller, and of a route that requires no authentication.
const (
	Anyone Role = "anyone"
	Viewer Role = "viewer"
	Member Role = "member"
	Admin  Role = "admin"
)

// Roles lists the roles in ascending order of privilege.
var Roles = []Role{Anyone, Viewer, Member, Admin}

// ErrForbidden is wrapped by every authorization failure.
var ErrForbidden = errors.New("not allowed")

func NewForbiddenError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrForbidden, fmt.Sprintf(format, args...))
}

// Principal is the caller of a request: a user, a token, or the local user if the console has no accounts.
type Principal struct {
	Name string `json:"name"`
	Role Role   `json:"role"`
	// Teams lists the teams whose resources a Member may modify.
	Teams []string `json:"teams"`
	// Authenticated reports whether Name was verified with a password or a token.
	Authenticated bool `json:"authenticated"`
}

// GetLocalPrincipal returns an unauthenticated Admin named after the operating system user of this process.
func GetLocalPrincipal() Principal {
	principal := Principal{Name: cmp.Or(os.Getenv("USER"), "local"), Role: Admin}
	if currentUser, err := user.Current(); err == nil {
		principal.Name = currentUser.Username
	}
	return principal
}

// UnauthenticatedName is the recorded name of a caller that connects directly to the Kafka cluster of an
// installation that has accounts.
const UnauthenticatedName = "unauthenticated"

// GetRecordedName returns the actor name to record for p's actions. claimedName, from --by or a request's "by"
// field, is used only if the installation has no accounts.
func (p Principal) GetRecordedName(claimedName string) string {
	if p.Authenticated || p.Name == UnauthenticatedName {
		return p.Name
	}
	return cmp.Or(claimedName, p.Name)
}

type contextKey struct{}

func NewContext(ctx context.Context, principal Principal) context.Context {
	return context.WithValue(ctx, contextKey{}, principal)
}

// FromContext returns the principal of ctx. The default is an Admin, because an in-process caller already has the
// Kafka credentials.
func FromContext(ctx context.Context) Principal {
	if principal, found := ctx.Value(contextKey{}).(Principal); found {
		return principal
	}
	return Principal{Role: Admin}
}

// RequireRole returns ErrForbidden if p.Role is lower than role, or if role is not in Roles.
func (p Principal) RequireRole(role Role) error {
	if requiredRank := slices.Index(Roles, role); requiredRank < 0 || slices.Index(Roles, p.Role) < requiredRank {
		return NewForbiddenError("this request requires the role %s; %s has the role %s", role, p.Name, p.Role)
	}
	return nil
}

// RequireOwnership returns ErrForbidden unless p is an Admin or a Member of team. An empty team requires an Admin.
// resourceName identifies the resource in the error.
func (p Principal) RequireOwnership(team, resourceName string) error {
	switch {
	case p.Role == Admin, p.Role == Member && slices.Contains(p.Teams, team):
		return nil
	case p.Role != Member:
		return p.RequireRole(Member)
	case team == "":
		return NewForbiddenError("%s belongs to no single team, so only an admin may change it", resourceName)
	}
	return NewForbiddenError("%s belongs to team %s, and %s is a member of %s",
		resourceName, team, p.Name, strings.Join(p.Teams, ", "))
}
