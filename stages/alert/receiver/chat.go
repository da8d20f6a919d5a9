package receiver

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const maxSlackTextBytes = 3000

// escapeSlackText also replaces @, which starts a mention in Slack-compatible services.
var escapeSlackText = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "@", "＠").Replace

type slack struct{}

func (slack) buildRequest(m *Message, _ time.Time) request {
	text := m.formatText(escapeSlackText, maxSlackTextBytes)
	return request{body: encodeJSON(jsonObject{"text": text, "mrkdwn": false, "unfurl_links": false})}
}

func (slack) checkResponse(status int, body []byte) error {
	if status/100 == 2 && strings.TrimSpace(string(body)) != "ok" {
		return newPermanentError(`HTTP %d with a body other than Slack's "ok"`, status)
	}
	return checkStatus(status)
}

// The bot APIs of DingTalk, Feishu and WeCom accept plain text, and report errors as a code in an HTTP 200 response.

const (
	// maxBotTextBytes keeps a body under 20 KB even if JSON escapes each byte as six.
	maxBotTextBytes   = 3000
	maxWeComTextBytes = 2048
)

var errBotRateLimited error = throttledError{errors.New("rate limit exceeded"), time.Minute}

type dingTalk struct{ secret, keyword string }

func (d dingTalk) buildRequest(m *Message, now time.Time) request {
	r := request{body: encodeTextMessage(formatBotText(m, d.keyword))}
	if d.secret != "" {
		timestamp := strconv.FormatInt(now.UnixMilli(), 10)
		r.query = url.Values{"timestamp": {timestamp}, "sign": {computeHMAC([]byte(d.secret), timestamp+"\n"+d.secret)}}
	}
	return r
}

func (dingTalk) checkResponse(status int, body []byte) error {
	return checkErrorCode(status, body, "errcode", map[int]error{
		410100: errBotRateLimited,
		310000: newPermanentError("the signature, keyword or source IP address does not match the bot's settings"),
		460101: newPermanentError("the message is too large"),
	})
}

type feishu struct{ secret, keyword string }

func (f feishu) buildRequest(m *Message, now time.Time) request {
	body := jsonObject{"msg_type": "text", "content": jsonObject{"text": formatBotText(m, f.keyword)}}
	if f.secret != "" {
		timestamp := strconv.FormatInt(now.Unix(), 10)
		body["timestamp"], body["sign"] = timestamp, computeHMAC([]byte(timestamp+"\n"+f.secret), "")
	}
	return request{body: encodeJSON(body)}
}

func (feishu) checkResponse(status int, body []byte) error {
	return checkErrorCode(status, body, "code", map[int]error{
		11232: errBotRateLimited,
		19021: newPermanentError("the signature is invalid, or this host's clock is skewed"),
	})
}

type weCom struct{}

func (weCom) buildRequest(m *Message, _ time.Time) request {
	return request{body: encodeTextMessage(m.formatText(escapeMentions, maxWeComTextBytes))}
}

func (weCom) checkResponse(status int, body []byte) error {
	return checkErrorCode(status, body, "errcode", map[int]error{45009: errBotRateLimited})
}

// encodeTextMessage returns the body that DingTalk and WeCom share.
func encodeTextMessage(text string) []byte {
	return encodeJSON(jsonObject{"msgtype": "text", "text": jsonObject{"content": text}})
}

func formatBotText(m *Message, keyword string) string {
	return strings.TrimSpace(keyword + " " + m.formatText(escapeMentions, maxBotTextBytes))
}

// checkErrorCode reads codeField of body. A code that is not in errorByCode is retryable, as it may indicate overload.
func checkErrorCode(status int, body []byte, codeField string, errorByCode map[int]error) error {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(body, &fields) // A body that is not JSON is handled like one without codeField.
	switch code, err := strconv.Atoi(string(fields[codeField])); {
	case err != nil && status/100 == 2:
		return fmt.Errorf("the response has no %s field", codeField)
	case err != nil || code == 0:
		return checkStatus(status)
	case errorByCode[code] != nil:
		return fmt.Errorf("%s %d: %w", codeField, code, errorByCode[code])
	default:
		return fmt.Errorf("%s %d", codeField, code)
	}
}
