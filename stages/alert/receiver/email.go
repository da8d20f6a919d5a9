package receiver

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/textproto"
	"os"
	"strings"

	"github.com/wneessen/go-mail"
	"github.com/wneessen/go-mail/smtp"

	"tallygate/internal/config"
	"tallygate/internal/retry"
)

const maxSubjectBytes, maxEmailTextBytes = 200, 16 << 10

type emailSender struct {
	*config.Email
	username, password string
}

func (e *emailSender) buildMessage(m *Message) *mail.Msg {
	message := mail.NewMsg(mail.WithNoDefaultUserAgent())
	_, _ = message.From(e.From), message.To(e.To...) // Package config has validated the addresses.
	// "=?" starts an RFC 2047 encoded word, which a mail client would decode to text that was never sanitized.
	message.Subject(strings.ReplaceAll(TruncateLine("[Tallygate] "+m.Summary, maxSubjectBytes), "=?", "= ?"))
	message.SetDateWithValue(m.Time)
	message.SetMessageIDWithValue(m.ID + "@tallygate.invalid")
	message.SetGenHeader("Auto-Submitted", "auto-generated")
	message.SetBodyString(mail.TypeTextPlain, m.formatText(func(line string) string { return line }, maxEmailTextBytes)+"\n")
	return message
}

func (e *emailSender) Send(ctx context.Context, m *Message) error {
	sessionCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	session, err := e.openSession(sessionCtx)
	if err == nil {
		err = sendMessage(session, e.buildMessage(m))
	}
	reply, isReply := errors.AsType[*textproto.Error](err)
	switch {
	case err == nil || retry.IsPermanent(err):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case isReply && reply.Code >= 500:
		return newPermanentError("SMTP reply code %d", reply.Code)
	case isReply:
		return fmt.Errorf("SMTP reply code %d", reply.Code)
	// go-mail has no sentinel errors for a missing extension.
	case strings.Contains(err.Error(), "does not support STARTTLS"):
		return newPermanentError("the SMTP server does not support STARTTLS; set tls: none to send unencrypted")
	case strings.Contains(err.Error(), "does not support SMTP AUTH"), errors.Is(err, mail.ErrNoSupportedAuthDiscovered):
		return newPermanentError("the SMTP server supports no AUTH mechanism with a username and a password")
	}
	return redactNetworkError(err)
}

// openSession connects, starts TLS and authenticates. The connection is closed when ctx is done.
func (e *emailSender) openSession(ctx context.Context) (*smtp.Client, error) {
	host, _, _ := net.SplitHostPort(e.Server)
	hostname, _ := os.Hostname() // selectHeloName handles an empty name.
	dial := func(dialCtx context.Context, network, _ string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(dialCtx, network, e.Server)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		if e.TLS == "implicit" {
			return tls.Client(conn, &tls.Config{ServerName: host, MinVersion: tls.VersionTLS12}), nil
		}
		return conn, nil
	}
	options := []mail.Option{
		mail.WithDialContextFunc(dial), mail.WithTimeout(RequestTimeout),
		mail.WithHELO(selectHeloName(e.Email, hostname)),
	}
	if e.TLS != "starttls" {
		options = append(options, mail.WithTLSPolicy(mail.NoTLS))
	}
	if e.username != "" {
		// PLAIN and LOGIN are preferred: advertised challenge-response mechanisms fail for hashed passwords.
		options = append(options, mail.WithOpportunisticSMTPAuth(mail.SMTPAuthPlain, mail.SMTPAuthLogin),
			mail.WithUsername(e.username), mail.WithPassword(e.password))
	}
	client, err := mail.NewClient(cmp.Or(host, "localhost"), options...)
	if err != nil {
		return nil, err
	}
	return client.DialToSMTPClientWithContext(ctx)
}

// selectHeloName returns the name for EHLO. Relays reject localhost and unqualified host names, such as a container's.
func selectHeloName(settings *config.Email, hostname string) string {
	senderDomain := strings.TrimRight(settings.From[strings.LastIndex(settings.From, "@")+1:], "> ")
	for _, name := range []string{hostname, senderDomain} {
		if config.IsDomainName(name) && !strings.HasPrefix(name, "localhost.") {
			return cmp.Or(settings.Helo, name)
		}
	}
	return cmp.Or(settings.Helo, "tallygate.invalid")
}

// sendMessage replaces mail.Client.Send, which aborts the transaction if the server rejects one recipient.
func sendMessage(session *smtp.Client, message *mail.Msg) error {
	sender, senderErr := message.GetSender(false)
	recipients, recipientsErr := message.GetRecipients()
	if err := cmp.Or(senderErr, recipientsErr); err != nil {
		return err
	}
	if err := session.Mail(sender); err != nil {
		return err
	}
	var rejections []string
	for _, recipient := range recipients {
		var reply *textproto.Error
		if err := session.Rcpt(recipient); errors.As(err, &reply) && reply.Code >= 500 {
			rejections = append(rejections, fmt.Sprintf("%s with %d", strings.Trim(recipient, "<>"), reply.Code))
		} else if err != nil {
			return err
		}
	}
	if len(rejections) < len(recipients) {
		if err := writeData(session, message); err != nil {
			return err
		}
	}
	_ = session.Quit() // The server has already accepted or rejected the message.
	if len(rejections) > 0 {
		return newPermanentError("the SMTP server rejected %d of %d recipients: %s",
			len(rejections), len(recipients), strings.Join(rejections, ", "))
	}
	return nil
}

func writeData(session *smtp.Client, message *mail.Msg) error {
	data, err := session.Data()
	if err != nil {
		return err
	}
	_, err = message.WriteTo(data)
	return errors.Join(err, data.Close())
}
