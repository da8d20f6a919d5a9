package config

import (
	"cmp"
	"fmt"
	"net/mail"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Receiver is a destination for notifications. Exactly one of its kind fields is set.
type Receiver struct {
	Named
	// Webhook posts JSON. Its defaults are `limit: 10/s` and `group_every: 0s`.
	Webhook *Signed `yaml:"webhook"`
	// Slack posts to an incoming webhook. Its defaults are `limit: 1/s` and `group_every: 30s`.
	Slack *Hook `yaml:"slack"`
	// DingTalk posts to a DingTalk bot. Its defaults are `limit: 20/m` and `group_every: 30s`.
	DingTalk *Robot `yaml:"dingtalk"`
	// Feishu posts to a Feishu bot. Its defaults are `limit: 100/m` and `group_every: 30s`.
	Feishu *Robot `yaml:"feishu"`
	// WeCom posts to a WeCom bot. Its defaults are `limit: 20/m` and `group_every: 30s`.
	WeCom *Hook `yaml:"wecom"`
	// PagerDuty uses the Events API v2. Its defaults are `limit: 120/m` and `group_every: 30s`.
	PagerDuty *PagerDuty `yaml:"pagerduty"`
	// Alertmanager posts to Prometheus Alertmanager. Its defaults are `limit: 10/s` and `group_every: 30s`.
	Alertmanager *Alertmanager `yaml:"alertmanager"`
	// Email sends by SMTP. Its defaults are `limit: 10/m` and `group_every: 5m`.
	Email *Email `yaml:"email"`

	// Limit is the request rate over all processes, such as `5/s` or `100/10m`. Requests are sequential and evenly
	// spaced. Two receivers with the same URL have separate limits.
	Limit Limit `yaml:"limit"`
	// GroupInterval is the minimum time between two notifications of one type and subject.
	GroupInterval *Duration `yaml:"group_every"`
	// RemindInterval is the interval between reminders of unacknowledged cases. `0s` disables them.
	RemindInterval Duration `yaml:"remind" default:"4h"`

	// Kind is the YAML key of the kind field that is set.
	Kind string
}

// Hook is a webhook URL, which may contain a token.
type Hook struct {
	// URL is the endpoint. Required.
	URL Secret `yaml:"url" short:""`
}

// Signed is a Hook whose requests are signed if Secret is set.
type Signed struct {
	Hook
	// Secret is the key for request signatures.
	Secret Secret `yaml:"secret"`
}

// Robot is a chat bot, which may accept only messages that contain Keyword.
type Robot struct {
	Signed
	// Keyword is a prefix for each message, for a bot that requires one.
	Keyword string `yaml:"keyword"`
}

type PagerDuty struct {
	// Key is the routing key. Required.
	Key Secret `yaml:"key" short:""`
	// URL is the endpoint.
	URL Secret `yaml:"url" default:"https://events.pagerduty.com/v2/enqueue"`
	// Severity is the severity of each incident.
	Severity string `yaml:"severity" default:"critical" enum:"critical,error,warning,info"`
}

type Alertmanager struct {
	// URL is the base URL of each replica. Required.
	URL []Secret `yaml:"url" short:""`
}

type Email struct {
	// Server is the SMTP server, as `host:port`. Required.
	Server string `yaml:"server"`
	// TLS selects how the connection is encrypted.
	TLS string `yaml:"tls" default:"starttls" enum:"starttls,implicit,none"`
	// Username enables authentication, which requires TLS. PLAIN or LOGIN is used if the server offers it, and
	// otherwise SCRAM, NTLM or CRAM-MD5.
	Username Secret `yaml:"username"`
	// Password is the password of `username`.
	Password Secret `yaml:"password"`
	// From is the sender's address. Required.
	From string `yaml:"from"`
	// To lists the recipients. If the server rejects some, the others still receive the message. Required.
	To []string `yaml:"to"`
	// Helo is the name in `EHLO`. The default is the host name if it is fully qualified, or else the domain of `from`.
	Helo string `yaml:"helo"`
}

// Limit is a rate such as 20/m or 100/10m, stored as the minimum interval between two requests.
type Limit struct{ MinInterval time.Duration }

func (l *Limit) UnmarshalText(text []byte) error {
	countText, period, _ := strings.Cut(strings.ReplaceAll(string(text), " ", ""), "/")
	if period != "" && period[0] > '9' {
		period = "1" + period
	}
	var per Duration
	count, err := strconv.ParseInt(countText, 10, 32)
	if err != nil || count < 1 || per.UnmarshalText([]byte(period)) != nil || per.Duration == 0 {
		return fmt.Errorf("%q is not a rate such as 5/s, 20/m or 100/10m", text)
	}
	l.MinInterval = (per.Duration + time.Duration(count-1)) / time.Duration(count)
	return nil
}

func (r *Receiver) validate(cursor Cursor) {
	setKind := func(name string, minInterval, groupInterval time.Duration, urls ...Secret) {
		if r.Kind != "" {
			cursor.Errorf("is both %s and %s; make it two receivers", r.Kind, name)
		}
		r.Kind = name
		r.Limit = cmp.Or(r.Limit, Limit{minInterval})
		r.GroupInterval = cmp.Or(r.GroupInterval, &Duration{groupInterval})
		for _, address := range urls {
			validateURL(cursor.Descend(name, "url"), address)
		}
	}
	const defaultGroupInterval = 30 * time.Second
	if r.Webhook != nil {
		setKind("webhook", time.Second/10, 0, r.Webhook.URL)
	}
	if r.Slack != nil {
		setKind("slack", time.Second, defaultGroupInterval, r.Slack.URL)
	}
	if r.DingTalk != nil {
		setKind("dingtalk", time.Minute/20, defaultGroupInterval, r.DingTalk.URL)
	}
	if r.Feishu != nil {
		setKind("feishu", time.Minute/100, defaultGroupInterval, r.Feishu.URL)
	}
	if r.WeCom != nil {
		setKind("wecom", time.Minute/20, defaultGroupInterval, r.WeCom.URL)
	}
	if r.PagerDuty != nil {
		setKind("pagerduty", time.Minute/120, defaultGroupInterval, r.PagerDuty.URL)
		if r.PagerDuty.Key == "" {
			cursor.Descend("pagerduty").Errorf("key is missing: the integration's routing key")
		}
	}
	if r.Alertmanager != nil {
		setKind("alertmanager", time.Second/10, defaultGroupInterval, r.Alertmanager.URL...)
		if len(r.Alertmanager.URL) == 0 {
			cursor.Descend("alertmanager").Errorf("url is missing: the base URL of each replica")
		}
	}
	if r.Email != nil {
		setKind("email", time.Minute/10, 5*time.Minute)
		r.Email.validate(cursor.Descend("email"))
	}
	if r.Kind == "" {
		cursor.Errorf("needs a kind: webhook, slack, dingtalk, feishu, wecom, pagerduty, alertmanager or email")
	}
}

func (e *Email) validate(cursor Cursor) {
	validateAddress(cursor.Descend("server"), e.Server)
	if _, err := mail.ParseAddress(e.From); err != nil {
		cursor.Descend("from").Errorf("%q is not an e-mail address", e.From)
	}
	if e.Username != "" && e.TLS == "none" {
		cursor.Descend("tls").Errorf("username needs starttls or implicit, or the password would be sent in plaintext")
	}
	if e.Helo != "" && !IsDomainName(e.Helo) {
		cursor.Descend("helo").Errorf("%q is not a domain name such as tallygate.example.com", e.Helo)
	}
	if len(e.To) == 0 {
		cursor.Errorf("to is missing")
	}
	for i, to := range e.To {
		if _, err := mail.ParseAddress(to); err != nil {
			cursor.Descend("to", strconv.Itoa(i)).Errorf("%q is not an e-mail address", to)
		}
	}
}

var domainNamePattern = regexp.MustCompile(`^[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+$`)

// IsDomainName reports whether text is an ASCII domain name of at least two labels.
func IsDomainName(text string) bool { return domainNamePattern.MatchString(text) }

// IsWebURL reports whether text is an absolute http or https URL.
func IsWebURL(text string) bool {
	u, err := url.Parse(text)
	return err == nil && u.Host != "" && (u.Scheme == "http" || u.Scheme == "https")
}

func validateURL(cursor Cursor, address Secret) {
	if address.IsLiteral() && !IsWebURL(string(address)) {
		cursor.Errorf("expected a URL that starts with http:// or https://")
	}
}
