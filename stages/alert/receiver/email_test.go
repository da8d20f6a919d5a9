package receiver

import (
	"crypto/tls"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"mime"
	"mime/quotedprintable"
	"net/http/httptest"
	"net/mail"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/test/servers"
)

func newEmailSender(t *testing.T, server *servers.MailServer, extraSettings string) Sender {
	return newSender(t, "email",
		fmt.Sprintf(`{server: "%s", from: "对账 <tally@example.test>", to: [a@example.test, b@example.test], %s}`,
			server.Address, extraSettings))
}

func parseEmail(t *testing.T, text string) (header mail.Header, subject, body string) {
	m, err := mail.ReadMessage(strings.NewReader(text))
	require.NoError(t, err)
	subject, err = new(mime.WordDecoder).DecodeHeader(m.Header.Get("Subject"))
	require.NoError(t, err)
	decoded, err := io.ReadAll(quotedprintable.NewReader(m.Body))
	require.NoError(t, err)
	return m.Header, subject, string(decoded)
}

// crypto/x509 loads the root certificates once, so no other test of this package may verify a certificate.
func TestSMTPAuthenticatesOnlyOverTLS(t *testing.T) {
	certificateSource := httptest.NewTLSServer(nil)
	certificateSource.Close()
	t.Setenv("SSL_CERT_FILE", servers.WriteFile(t, "ca.pem",
		string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateSource.Certificate().Raw}))))
	tlsConfig := &tls.Config{Certificates: certificateSource.TLS.Certificates}
	const credentials = "username: tally, password: TOKEN, helo: host.example.test"

	for _, mode := range []string{"starttls", "implicit"} {
		server := servers.StartMailServer(t, servers.MailOptions{TLS: tlsConfig, ImplicitTLS: mode == "implicit"})
		require.NoError(t, newEmailSender(t, server, credentials+", tls: "+mode).Send(t.Context(), newMessage()))
		actual := server.ListMails()[0]
		require.True(t, actual.UsedTLS)
		require.Equal(t, []string{
			"EHLO host.example.test", "AUTH PLAIN " + base64.StdEncoding.EncodeToString([]byte("\x00tally\x00"+token)),
			"MAIL FROM:<tally@example.test>", "RCPT TO:<a@example.test>", "RCPT TO:<b@example.test>", "DATA",
		}, actual.Commands)
		header, subject, body := parseEmail(t, actual.Text)
		require.Equal(t, "<msg_1@tallygate.invalid>", header.Get("Message-ID"))
		require.Equal(t, "[Tallygate] settle: 2 cases opened", subject)
		require.Equal(t, strings.ReplaceAll(messageText, `\n`, "\n")+"\n", body)
	}

	loginOnly := servers.StartMailServer(t, servers.MailOptions{TLS: tlsConfig, AuthMechanisms: "LOGIN XOAUTH2"})
	require.NoError(t, newEmailSender(t, loginOnly, credentials).Send(t.Context(), newMessage()))
	require.Contains(t, loginOnly.ListMails()[0].Commands,
		"AUTH LOGIN dGFsbHk= "+base64.StdEncoding.EncodeToString([]byte(token)))

	oauthOnly := servers.StartMailServer(t, servers.MailOptions{TLS: tlsConfig, AuthMechanisms: "XOAUTH2"})
	requirePermanent(t, "the SMTP server supports no AUTH mechanism with a username and a password",
		newEmailSender(t, oauthOnly, credentials).Send(t.Context(), newMessage()))

	echo := servers.StartMailServer(t,
		servers.MailOptions{TLS: tlsConfig, Replies: map[string]string{"AUTH": "535 not " + token}})
	requirePermanent(t, "SMTP reply code 535", newEmailSender(t, echo, credentials).Send(t.Context(), newMessage()))

	plain := servers.StartMailServer(t, servers.MailOptions{})
	require.ErrorContains(t, newEmailSender(t, plain, credentials).Send(t.Context(), newMessage()),
		"does not support STARTTLS")
	require.Empty(t, plain.ListMails())
}

func TestRejectedRecipientDoesNotBlockOtherRecipients(t *testing.T) {
	server := servers.StartMailServer(t, servers.MailOptions{Replies: map[string]string{"RCPT TO:<a@": "550 no such user"}})
	requirePermanent(t, "the SMTP server rejected 1 of 2 recipients: a@example.test with 550",
		newEmailSender(t, server, "tls: none").Send(t.Context(), newMessage()))
	require.Contains(t, server.ListMails()[0].Commands, "RCPT TO:<b@example.test>")

	busy := servers.StartMailServer(t, servers.MailOptions{Replies: map[string]string{"RCPT TO:<b@": "451 later"}})
	requireRetryable(t, newEmailSender(t, busy, "tls: none").Send(t.Context(), newMessage()))
	require.Empty(t, busy.ListMails(), "a retry would duplicate the email to the first recipient")
}

func TestHeloNameIsAQualifiedDomainName(t *testing.T) {
	for _, c := range []struct{ hostname, from, expected string }{
		{"worker-1.example.test", "tally@pay.test", "worker-1.example.test"},
		{"3f9c2a1b7d", "Tally <tally@pay.test>", "pay.test"},
		{"localhost.localdomain", "tally@pay.test", "pay.test"},
		{"localhost", "tally@localhost", "tallygate.invalid"},
	} {
		require.Equal(t, c.expected, selectHeloName(&config.Email{From: c.from}, c.hostname))
	}

	relay := servers.StartMailServer(t,
		servers.MailOptions{Replies: map[string]string{"EHLO localhost": "421 try again later",
			"HELO localhost": "421 try again later"}})
	require.NoError(t, newEmailSender(t, relay, "tls: none").Send(t.Context(), newMessage()))
	require.Len(t, relay.ListMails(), 1)
}
