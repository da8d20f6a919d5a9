package receiver

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/retry"
)

// RequestTimeout limits one HTTP request or SMTP operation.
const RequestTimeout = 10 * time.Second

type Sender interface {
	// Send returns ErrSkipped, the context's error, or a delivery failure. A failure is retryable unless
	// retry.IsPermanent is true of it; see also GetRetryAfter.
	Send(ctx context.Context, m *Message) error
}

// ErrSkipped means that the receiver's protocol cannot represent the message.
var ErrSkipped = errors.New("the receiver does not support this notification type")

// throttledError is a failure for which the receiver requested a delay before the next request.
type throttledError struct {
	error
	retryAfter time.Duration
}

func (e throttledError) Unwrap() error { return e.error }

// GetRetryAfter returns the delay that the receiver requested with the failure err, or 0.
func GetRetryAfter(err error) time.Duration {
	throttled, _ := errors.AsType[throttledError](err)
	return throttled.retryAfter
}

func newPermanentError(format string, args ...any) error {
	return retry.MarkPermanent(fmt.Errorf(format, args...))
}

// New resolves the secrets in settings and returns a sender. It does no network I/O.
func New(settings *config.Receiver) (Sender, error) {
	secrets := new(secretResolver)
	sender := buildSender(settings, secrets)
	if secrets.err != nil {
		return nil, fmt.Errorf("receiver %s: %w", settings.Name, secrets.err)
	}
	return sender, nil
}

// RenderPreview returns the request body or the email for m, with each secret masked.
func RenderPreview(settings *config.Receiver, m *Message) string {
	sender := buildSender(settings, &secretResolver{masked: true})
	if s, isHTTP := sender.(*httpSender); isHTTP {
		return string(s.buildRequest(m, m.Time).body)
	}
	var text strings.Builder
	_, _ = sender.(*emailSender).buildMessage(m).WriteTo(&text) // Writing to a strings.Builder cannot fail.
	return text.String()
}

func buildSender(r *config.Receiver, secrets *secretResolver) Sender {
	newHTTPSender := func(p protocol, urls ...config.Secret) Sender {
		sender := &httpSender{protocol: p, retryDelay: max(r.Limit.MinInterval, minRetryDelay)}
		for _, secretURL := range urls {
			sender.urls = append(sender.urls, secrets.resolveURL(secretURL))
		}
		return sender
	}
	switch {
	case r.Slack != nil:
		return newHTTPSender(slack{}, r.Slack.URL)
	case r.DingTalk != nil:
		return newHTTPSender(dingTalk{secrets.resolveText(r.DingTalk.Secret), r.DingTalk.Keyword}, r.DingTalk.URL)
	case r.Feishu != nil:
		return newHTTPSender(feishu{secrets.resolveText(r.Feishu.Secret), r.Feishu.Keyword}, r.Feishu.URL)
	case r.WeCom != nil:
		return newHTTPSender(weCom{}, r.WeCom.URL)
	case r.PagerDuty != nil:
		return newHTTPSender(pagerDuty{secrets.resolveText(r.PagerDuty.Key), r.PagerDuty.Severity}, r.PagerDuty.URL)
	case r.Alertmanager != nil:
		return newHTTPSender(alertmanager{}, r.Alertmanager.URL...)
	case r.Email != nil:
		return &emailSender{r.Email, secrets.resolveText(r.Email.Username), secrets.resolveText(r.Email.Password)}
	}
	return newHTTPSender(webhook{secrets.resolveSigningKey(r.Webhook.Secret)}, r.Webhook.URL)
}

// secretResolver expands the environment variables in secrets. err is the first error of any call.
type secretResolver struct {
	// masked makes each secret resolve to its redacted form.
	masked bool
	err    error
}

func (s *secretResolver) resolveText(secret config.Secret) string {
	if s.masked && secret != "" {
		return secret.String()
	}
	value, err := secret.Resolve()
	value = strings.TrimSpace(value) // A value that was read from a file often ends with a newline.
	if err == nil && value == "" && secret != "" {
		err = errors.New("the environment variable of a secret is empty")
	}
	s.err = cmp.Or(s.err, err)
	return value
}

func (s *secretResolver) resolveURL(secret config.Secret) *url.URL {
	text := s.resolveText(secret)
	if !config.IsWebURL(text) {
		s.err = cmp.Or(s.err, errors.New("url is malformed or does not start with http:// or https://"))
	}
	parsed, _ := url.Parse(text)
	return parsed
}

// resolveSigningKey decodes a secret with the Standard Webhooks prefix whsec_. Any other secret is the raw key.
func (s *secretResolver) resolveSigningKey(secret config.Secret) []byte {
	text, isEncoded := strings.CutPrefix(s.resolveText(secret), "whsec_")
	if !isEncoded {
		return []byte(text)
	}
	key, err := base64.StdEncoding.DecodeString(text)
	if err != nil || len(key) == 0 {
		s.err = cmp.Or(s.err, errors.New("secret starts with whsec_, but the rest is not base64"))
	}
	return key
}

// computeHMAC returns the HMAC-SHA256 of message in base64.
func computeHMAC(key []byte, message string) string {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(message))
	return base64.StdEncoding.EncodeToString(mac.Sum(nil))
}
