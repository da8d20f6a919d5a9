package servers

import (
	"cmp"
	"crypto/tls"
	"encoding/base64"
	"net"
	"net/textproto"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
)

// MailOptions describes a mail server. The zero value has no TLS and accepts every message.
type MailOptions struct {
	// TLS is offered through STARTTLS. With implicit TLS, the connection starts with the TLS handshake.
	TLS         *tls.Config
	ImplicitTLS bool
	// AuthMechanisms is the value of the AUTH extension, by default PLAIN. Other mechanisms get 504.
	AuthMechanisms string
	// Replies overrides the reply to a command. Its keys are command prefixes.
	Replies map[string]string
}

// MailServer is an SMTP server that records the messages that it receives.
type MailServer struct {
	Address string

	options MailOptions
	mu      sync.Mutex
	mails   []Mail
}

// Mail is a message that a MailServer accepted.
type Mail struct {
	Time time.Time
	// Commands lists the accepted commands since the TLS handshake, or since the connection opened if there was none.
	Commands []string
	UsedTLS  bool
	Text     string
}

// StartMailServer starts a MailServer.
func StartMailServer(t T, options MailOptions) *MailServer {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	s := &MailServer{Address: listener.Addr().String(), options: options}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go s.serve(conn)
		}
	}()
	return s
}

func (s *MailServer) serve(conn net.Conn) {
	defer conn.Close()
	var mail Mail
	textConn := textproto.NewConn(conn)
	startTLS := func() { textConn, mail = textproto.NewConn(tls.Server(conn, s.options.TLS)), Mail{UsedTLS: true} }
	if s.options.ImplicitTLS {
		startTLS()
	}
	for reply := "220 ready"; textConn.PrintfLine("%s", reply) == nil; {
		switch reply[:3] {
		case "354":
			body, err := textConn.ReadDotBytes()
			if err != nil {
				return
			}
			mail.Time, mail.Text, reply = time.Now(), string(body), "250 accepted"
			s.mu.Lock()
			s.mails = append(s.mails, mail)
			s.mu.Unlock()
			continue
		case "220":
			if len(mail.Commands) > 0 {
				startTLS()
			}
		}
		command, err := textConn.ReadLine()
		if err != nil {
			return
		}
		if command == "AUTH LOGIN" && s.getReply(command) < "400" {
			command += readLoginResponses(textConn)
		}
		if reply = s.getReply(command); reply < "400" {
			mail.Commands = append(mail.Commands, command)
		}
	}
}

// readLoginResponses sends the two challenges of AUTH LOGIN, and returns each response after a space.
func readLoginResponses(textConn *textproto.Conn) (responses string) {
	for _, challenge := range []string{"Username:", "Password:"} {
		// A write error is detected when the next reply is written.
		_ = textConn.PrintfLine("334 %s", base64.StdEncoding.EncodeToString([]byte(challenge)))
		response, _ := textConn.ReadLine()
		responses += " " + response
	}
	return responses
}

func (s *MailServer) getReply(command string) string {
	for prefix, reply := range s.options.Replies {
		if strings.HasPrefix(command, prefix) {
			return reply
		}
	}
	verb, arguments, _ := strings.Cut(command, " ")
	mechanisms := cmp.Or(s.options.AuthMechanisms, "PLAIN")
	mechanism, _, _ := strings.Cut(arguments, " ")
	if verb == "AUTH" && !slices.Contains(strings.Fields(mechanisms), mechanism) {
		return "504 unrecognized authentication type"
	}
	if verb == "EHLO" && s.options.TLS != nil {
		return "250-hello\r\n250-STARTTLS\r\n250 AUTH " + mechanisms
	}
	replies := map[string]string{
		"STARTTLS": "220 ready for TLS", "AUTH": "235 authenticated", "DATA": "354 send data", "QUIT": "221 closing",
	}
	return cmp.Or(replies[verb], "250 ok")
}

// ListMails returns the accepted messages, oldest first.
func (s *MailServer) ListMails() []Mail {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.mails)
}
