package mysql

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"

	"tallygate/internal/config"
)

// Address is a parsed mysql:// URL.
type Address struct {
	// Hosts has the URL's host and then its failover hosts, each as host:port.
	Hosts          []string
	User, Password string

	schema        string
	tls           *tls.Config // nil with tls=off
	isTLSOptional bool
}

// ParseAddress resolves secret and parses it as a URL of the form
//
//	mysql://user:password@host:3306/schema?tls=verify&ca=ca.pem&failover=host2:3306
//
// Its errors do not quote the URL, because a misparsed password can end up in any part of it.
func ParseAddress(secret config.Secret) (*Address, error) {
	text, err := secret.Resolve()
	if err != nil {
		return nil, err
	}
	parsed, err := url.Parse(text)
	// An @ after the host ends an unescaped password, part of which was parsed as the host.
	if err != nil || parsed.Scheme != "mysql" && parsed.Scheme != "mariadb" || parsed.Hostname() == "" ||
		parsed.User == nil || strings.Contains(parsed.Path+parsed.Fragment, "@") {
		return nil, errors.New("the URL must have the form mysql://user:password@host:3306, " +
			"with any of @ : / ? # % in the password percent-encoded")
	}
	a := &Address{User: parsed.User.Username(), schema: strings.TrimPrefix(parsed.Path, "/")}
	a.Password, _ = parsed.User.Password()
	options, err := url.ParseQuery(parsed.RawQuery)
	if err != nil {
		return nil, errors.New("the URL's options must have the form name=value, joined by &")
	}
	for name, values := range options {
		if !slices.Contains([]string{"failover", "tls", "ca", "cert", "key"}, name) || len(values) > 1 {
			return nil, errors.New("the URL has an unknown option: expected tls, ca, cert, key or failover, each given once")
		}
	}
	if strings.ContainsAny(options.Get("failover"), "/@ ") {
		return nil, errors.New("the URL's failover option must be a comma-separated list of host:port")
	}
	for _, host := range append([]string{parsed.Host}, strings.Split(options.Get("failover"), ",")...) {
		if host != "" {
			hostURL := url.URL{Host: host}
			a.Hosts = append(a.Hosts, net.JoinHostPort(hostURL.Hostname(), cmp.Or(hostURL.Port(), "3306")))
		}
	}
	return a, a.configureTLS(options)
}

func (a *Address) configureTLS(options url.Values) (err error) {
	mode := options.Get("tls")
	if mode == "" && options.Has("ca") {
		mode = "verify"
	}
	switch {
	case options.Has("ca") && mode != "verify":
		return errors.New("the URL's ca option has an effect only with tls=verify")
	case mode == "off":
		return nil
	case !slices.Contains([]string{"", "preferred", "required", "verify"}, mode):
		return errors.New("the URL's tls option must be verify, required, preferred or off")
	case (options.Has("cert") || options.Has("key")) && (options.Get("cert") == "" || options.Get("key") == ""):
		return errors.New("the URL's cert and key options must be given together")
	}
	// Paths in a URL are relative to the working directory, so the loader gets a topology without a file name.
	files := &config.TLS{CA: options.Get("ca"), Cert: options.Get("cert"), Key: options.Get("key")}
	a.tls, err = new(config.Topology).LoadClientTLS(files)
	if err != nil {
		return fmt.Errorf("the URL's ca, cert or key option: %w", err)
	}
	// As in the mysql client, only tls=verify checks the certificate, since a server's default one is self-signed.
	a.tls.InsecureSkipVerify, a.isTLSOptional = mode != "verify", mode == "" || mode == "preferred"
	return nil
}
