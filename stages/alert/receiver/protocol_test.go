package receiver

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/retry"
	"tallygate/test/servers"
)

func TestSignaturesMatchKnownValues(t *testing.T) {
	now, key := time.Unix(1700000000, 0), make([]byte, 32)
	for i := range key {
		key[i] = byte(i)
	}
	settings := `{url: "http://127.0.0.1:1", secret: "whsec_` + base64.StdEncoding.EncodeToString(key) + `"}`
	signer := newSender(t, "webhook", settings).(*httpSender).protocol.(webhook)
	require.Equal(t, "v1,HyIQftJTqiAdHUdGs4N90DHr42+KgVPaXMuQdStS+Y4=",
		signer.computeSignature("msg_1", "1700000000", []byte(`{"type":"alert.firing"}`)))

	query := dingTalk{secret: "SECexample"}.buildRequest(newMessage(), now).query
	require.Equal(t, "sign=uroalHrWHORz59talE1o26b8HuX2kOp8WlAN91F9Pj0%3D&timestamp=1700000000000", query.Encode())

	require.JSONEq(t, `{"timestamp":"1700000000","sign":"IDYtqgwsyU5irwQ/8nvd4ncBjc/KPCpVGkxbLfWDsyg=",
		"msg_type":"text","content":{"text":"`+messageText+`"}}`,
		string(feishu{secret: "example"}.buildRequest(newMessage(), now).body))
}

func TestChatServicesGetPlainText(t *testing.T) {
	for kind, body := range map[string]string{
		"slack":    `{"text":"%s","mrkdwn":false,"unfurl_links":false}`,
		"dingtalk": `{"msgtype":"text","text":{"content":"对账 %s"}}`,
		"wecom":    `{"msgtype":"text","text":{"content":"%s"}}`,
	} {
		request := captureRequest(t, kind, newMessage())
		require.JSONEq(t, fmt.Sprintf(body, messageText), request.Body)
		require.Equal(t, "application/json", request.Header.Get("Content-Type"))
	}
}

func TestRetryHasSameIDAndNewSignature(t *testing.T) {
	t.Parallel()
	stub := servers.StartWebhook(t)
	stub.SetStatus(http.StatusBadGateway)
	requireRetryable(t, newSenderForURL(t, "webhook", stub.URL).Send(t.Context(), newMessage()))
	require.Len(t, stub.ListRequests(), 2)
	for _, r := range stub.ListRequests() {
		require.Equal(t, "msg_1", r.Header.Get("webhook-id"))
		require.Equal(t, "v1,"+computeHMAC([]byte(token), "msg_1."+r.Header.Get("webhook-timestamp")+"."+r.Body),
			r.Header.Get("webhook-signature"))
		seconds, err := strconv.ParseInt(r.Header.Get("webhook-timestamp"), 10, 64)
		require.NoError(t, err)
		require.Greater(t, seconds, newMessage().Time.Unix(), "the timestamp is the send time, not Message.Time")
	}

	require.Error(t, newSenderForURL(t, "dingtalk", stub.URL).Send(t.Context(), newMessage()))
	first, second := stub.ListRequests()[2].Query, stub.ListRequests()[3].Query
	require.NotEqual(t, first["timestamp"], second["timestamp"])
	require.Equal(t, []string{token}, second["access_token"])
	require.Equal(t, []string{computeHMAC([]byte("SEC"+token), second.Get("timestamp")+"\nSEC"+token)}, second["sign"])
}

func TestCheckResponseClassifiesFailures(t *testing.T) {
	t.Parallel()
	const retryable, permanent, throttled = "retryable", "permanent", "throttled"
	for _, c := range []struct {
		kind            string
		status          int
		reply, expected string
	}{
		{"webhook", 410, "", permanent},
		{"webhook", 413, "", permanent},
		{"webhook", 404, "", retryable},
		{"webhook", 503, "", retryable},
		{"slack", 200, "<html>", permanent},
		{"slack", 403, "action_prohibited", permanent},
		{"slack", 429, "", retryable},
		{"slack", 500, "", retryable},
		{"dingtalk", 200, `{"errcode":410100}`, throttled},
		{"dingtalk", 200, `{"errcode":310000}`, permanent},
		{"dingtalk", 200, `{"errcode":460101}`, permanent},
		{"dingtalk", 200, `{"errcode":-1}`, retryable},
		{"dingtalk", 200, `{}`, retryable},
		{"dingtalk", 200, `{"errcode":null}`, retryable},
		{"feishu", 200, `{"code":11232}`, throttled},
		{"feishu", 200, `{"code":19021}`, permanent},
		{"feishu", 200, `{"errcode":0}`, retryable},
		{"wecom", 200, `{"errcode":45009}`, throttled},
		{"wecom", 200, ``, retryable},
		{"wecom", 502, `{"errcode":0}`, retryable},
		{"pagerduty", 200, "", retryable},
		{"pagerduty", 400, "", permanent},
		{"pagerduty", 429, "", retryable},
		{"alertmanager", 400, "", permanent},
		{"alertmanager", 500, "", retryable},
	} {
		sender := newSenderForURL(t, c.kind, "http://127.0.0.1:1").(*httpSender)
		failure, actual := sender.checkResponse(c.status, []byte(c.reply)), retryable
		require.Error(t, failure, "%v", c)
		if retry.IsPermanent(failure) {
			actual = permanent
		} else if GetRetryAfter(failure) > 0 {
			actual = throttled
		}
		require.Equal(t, c.expected, actual, "%v", c)
	}
}

func TestRetryAfterIsCappedAndPreventsImmediateRetry(t *testing.T) {
	for header, expected := range map[string]time.Duration{"7": 7 * time.Second, "86400": maxRetryAfter} {
		var calls atomic.Int32
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			calls.Add(1)
			w.Header().Set("Retry-After", header)
			w.WriteHeader(http.StatusTooManyRequests)
		}))
		defer server.Close()
		require.Equal(t, expected, GetRetryAfter(newSenderForURL(t, "slack", server.URL).Send(t.Context(), newMessage())))
		require.EqualValues(t, 1, calls.Load())
	}
}

func TestRedirectIsNotFollowed(t *testing.T) {
	t.Parallel()
	redirectTarget := servers.StartWebhook(t)
	server := httptest.NewServer(http.RedirectHandler(redirectTarget.URL, http.StatusTemporaryRedirect))
	defer server.Close()
	require.ErrorContains(t, newSenderForURL(t, "webhook", server.URL).Send(t.Context(), newMessage()), "HTTP 307")
	require.Empty(t, redirectTarget.ListRequests())
}

func newResolvedMessage(openCount int64) *Message {
	m := newMessage()
	m.ID, m.Type, m.OpenCount = "msg_2", CaseResolved, openCount
	return m
}

func TestPagerDutyIncidentResolvesWithItsLastCase(t *testing.T) {
	type payload struct{ Summary, Source, Severity string }
	type event struct {
		RoutingKey string `json:"routing_key"`
		Action     string `json:"event_action"`
		DedupKey   string `json:"dedup_key"`
		Payload    payload
	}
	s, stub := startStubServer(t, "pagerduty")
	other := newMessage()
	other.Rule = "other"
	require.NoError(t, s.Send(t.Context(), newMessage()))
	require.ErrorIs(t, s.Send(t.Context(), newResolvedMessage(1)), ErrSkipped)
	require.NoError(t, s.Send(t.Context(), newResolvedMessage(0)))
	require.NoError(t, s.Send(t.Context(), other))

	actual := stub.ListRequests()
	trigger := decodeJSON[event](t, actual[0].Body)
	require.Equal(t, event{token, "trigger", trigger.DedupKey, payload{newMessage().Summary, "tallygate", "critical"}},
		trigger)
	require.Equal(t, event{RoutingKey: token, Action: "resolve", DedupKey: trigger.DedupKey},
		decodeJSON[event](t, actual[1].Body))
	require.NotEqual(t, trigger.DedupKey, decodeJSON[event](t, actual[2].Body).DedupKey)
}

func TestEveryAlertmanagerReplicaGetsEachMessage(t *testing.T) {
	t.Parallel()
	type alert struct {
		Labels           map[string]string
		StartsAt, EndsAt time.Time
	}
	available, unavailable := servers.StartWebhook(t), servers.StartWebhook(t)
	unavailable.SetStatus(http.StatusServiceUnavailable)
	s := newSender(t, "alertmanager", fmt.Sprintf(`{url: ["%s/", "%s/api/v2/alerts"]}`, unavailable.URL, available.URL))
	for _, m := range []*Message{newMessage(), newResolvedMessage(1), newResolvedMessage(0)} {
		require.NoError(t, s.Send(t.Context(), m))
	}
	require.Equal(t, "/api/v2/alerts", unavailable.ListRequests()[0].Path)
	require.Len(t, available.ListRequests(), 3)
	for i, r := range available.ListRequests() {
		a := decodeJSON[[]alert](t, r.Body)[0]
		require.Equal(t, "/api/v2/alerts", r.Path)
		require.Equal(t, map[string]string{"alertname": "tallygate_cases", "team": "payments", "rule": "settle"},
			a.Labels)
		require.False(t, a.EndsAt.Before(a.StartsAt))
		require.Equal(t, i < 2, a.EndsAt.After(r.Time.Add(2*RefreshInterval)), "firing")
		require.Equal(t, i == 2, a.EndsAt.Before(r.Time), "ended")
	}
}
