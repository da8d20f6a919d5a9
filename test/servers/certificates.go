package servers

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"

	"github.com/stretchr/testify/require"
)

// CertificateAuthority signs certificates for one test.
type CertificateAuthority struct {
	// CertificatePath is the path of the authority's certificate, in PEM.
	CertificatePath string

	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// NewCertificateAuthority creates an authority with a new key and a self-signed certificate.
func NewCertificateAuthority(t T) *CertificateAuthority {
	a := &CertificateAuthority{}
	der, key := a.createCertificate(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: "authority"},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	var err error
	a.certificate, err = x509.ParseCertificate(der)
	require.NoError(t, err)
	a.key, a.CertificatePath = key, WriteFile(t, "ca.pem", encodePEM("CERTIFICATE", der))
	return a
}

// createCertificate returns a certificate in DER and its new key. It is self-signed if a.certificate is nil.
func (a *CertificateAuthority) createCertificate(t T, template *x509.Certificate) ([]byte, *ecdsa.PrivateKey) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	parent, signer := a.certificate, a.key
	if parent == nil {
		parent, signer = template, key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, &key.PublicKey, signer)
	require.NoError(t, err)
	return der, key
}

// IssueCertificate returns the PEM of a key and a certificate for the loopback address.
func (a *CertificateAuthority) IssueCertificate(t T, name string) string {
	der, key := a.createCertificate(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	})
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	return encodePEM("PRIVATE KEY", keyDER) + encodePEM("CERTIFICATE", der)
}

// NewClientConfig returns a TLS client configuration that trusts only this authority.
func (a *CertificateAuthority) NewClientConfig() *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(a.certificate)
	return config
}

func encodePEM(blockType string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der}))
}
