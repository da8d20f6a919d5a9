package auth

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/bcrypt"
	"golang.org/x/time/rate"
)

const (
	minPasswordBytes = 8
	minTokenBytes    = 16

	// Login attempts are limited by a token bucket for each account name.
	loginBurst          = 10
	loginRefillInterval = 6 * time.Second
)

var (
	ErrInvalidCredentials = errors.New("the name or the password is wrong")
	ErrTooManyAttempts    = errors.New("too many login attempts for this name; retry in a minute")
)

type account struct {
	Principal
	// secret is a token, a password, or a bcrypt hash if isHashed is set.
	secret            string
	isToken, isHashed bool
}

// Accounts holds the users and tokens of a console. It is safe for concurrent use once all have been added.
type Accounts struct {
	accounts   []*account
	sessionKey []byte
	// loginLimiters is indexed by the hash of a name, so that unknown names use no memory and are limited like
	// existing ones.
	loginLimiters [1024]*rate.Limiter
	hashSeed      maphash.Seed
	// bcryptMutex limits password hashing to one core, because the process may also run the gate.
	bcryptMutex sync.Mutex
}

// NewAccounts returns an empty set of accounts, which is usable even with an error. If sessionKey is empty, a
// random key is generated and sessions are valid only in this process.
func NewAccounts(sessionKey string) (*Accounts, error) {
	a := &Accounts{sessionKey: []byte(cmp.Or(sessionKey, rand.Text())), hashSeed: maphash.MakeSeed()}
	for i := range a.loginLimiters {
		a.loginLimiters[i] = rate.NewLimiter(rate.Every(loginRefillInterval), loginBurst)
	}
	if len(a.sessionKey) < minTokenBytes {
		return a, fmt.Errorf("the key must have at least %d characters", minTokenBytes)
	}
	return a, nil
}

func (a *Accounts) IsEmpty() bool { return len(a.accounts) == 0 }

// AddUser adds a user. password is plain text or a bcrypt hash.
func (a *Accounts) AddUser(principal Principal, password string) error {
	_, err := bcrypt.Cost([]byte(password))
	isHashed := err == nil
	switch {
	case !isHashed && (strings.HasPrefix(password, "$2") || strings.HasPrefix(password, "$apr1$")):
		return errors.New("the password has a hash prefix but is not a valid bcrypt hash; " +
			"generate one with `htpasswd -nB NAME`")
	case len(password) < minPasswordBytes:
		return fmt.Errorf("the password must have at least %d characters", minPasswordBytes)
	}
	principal.Authenticated = true
	a.accounts = append(a.accounts, &account{Principal: principal, secret: password, isHashed: isHashed})
	return nil
}

// AddToken adds a bearer token. Login also accepts it as the password of principal.Name.
func (a *Accounts) AddToken(principal Principal, token string) error {
	if len(token) < minTokenBytes {
		return fmt.Errorf("the token must have at least %d characters; generate one with `openssl rand -hex 24`",
			minTokenBytes)
	}
	if other, isDuplicate := a.AuthenticateToken(token); isDuplicate {
		return fmt.Errorf("%s has the same token", other.Name)
	}
	principal.Authenticated = true
	a.accounts = append(a.accounts, &account{Principal: principal, secret: token, isToken: true})
	return nil
}

func (a *account) verifySecret(secret string) bool {
	if a.isHashed {
		return bcrypt.CompareHashAndPassword([]byte(a.secret), []byte(secret)) == nil
	}
	actual, expected := sha256.Sum256([]byte(secret)), sha256.Sum256([]byte(a.secret))
	return subtle.ConstantTimeCompare(actual[:], expected[:]) == 1
}

func (a *Accounts) findAccount(matches func(*account) bool) *account {
	if i := slices.IndexFunc(a.accounts, matches); i >= 0 {
		return a.accounts[i]
	}
	return nil
}

func (a *Accounts) AuthenticateToken(token string) (Principal, bool) {
	if found := a.findAccount(func(c *account) bool { return c.isToken && c.verifySecret(token) }); found != nil {
		return found.Principal, true
	}
	return Principal{}, false
}

// Login verifies name and password, and returns the principal with a session cookie that expires after SessionTTL.
func (a *Accounts) Login(name, password string, now time.Time) (_ Principal, cookie string, _ error) {
	limiter := a.loginLimiters[maphash.String(a.hashSeed, name)%uint64(len(a.loginLimiters))]
	if !limiter.AllowN(now, 1) {
		return Principal{}, "", ErrTooManyAttempts
	}
	a.bcryptMutex.Lock()
	defer a.bcryptMutex.Unlock()
	found := a.findAccount(func(c *account) bool { return c.Name == name })
	hashed := a.findAccount(func(c *account) bool { return c.isHashed })
	if hashed != nil && (found == nil || !found.isHashed) {
		hashed.verifySecret(password) // Equalize the response time, which would otherwise reveal which names exist.
	}
	if found == nil || !found.verifySecret(password) {
		return Principal{}, "", ErrInvalidCredentials
	}
	return found.Principal, a.signSession(found, now.Add(SessionTTL).Unix(), rand.Text()), nil
}

const SessionTTL = 12 * time.Hour

// Session is a verified session cookie.
type Session struct {
	Principal
	// ID is random and identifies the session in a revocation. It is not a credential.
	ID     string
	Expiry time.Time
}

// signSession returns the cookie value NAME.EXPIRY.ID.MAC. The MAC covers the account's secret, so a password
// change invalidates the session.
func (a *Accounts) signSession(owner *account, expirySeconds int64, id string) string {
	mac := hmac.New(sha256.New, a.sessionKey)
	fmt.Fprintf(mac, "%q %d %q %q", owner.Name, expirySeconds, id, owner.secret)
	return fmt.Sprintf("%x.%d.%s.%x", owner.Name, expirySeconds, id, mac.Sum(nil))
}

// VerifySession checks the signature and expiry of a cookie from Login. The caller must also check that the
// session has not been revoked.
func (a *Accounts) VerifySession(cookie string, now time.Time) (_ Session, isValid bool) {
	parts := strings.SplitN(cookie, ".", 4)
	if len(parts) < 4 {
		return Session{}, false
	}
	hexName, id := parts[0], parts[2]
	expirySeconds, err := strconv.ParseInt(parts[1], 10, 64)
	owner := a.findAccount(func(c *account) bool { return hex.EncodeToString([]byte(c.Name)) == hexName })
	if err != nil || owner == nil || now.Unix() >= expirySeconds ||
		!hmac.Equal([]byte(cookie), []byte(a.signSession(owner, expirySeconds, id))) {
		return Session{}, false
	}
	return Session{owner.Principal, id, time.Unix(expirySeconds, 0)}, true
}
