package receiver

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/retry"
	"tallygate/test/servers"
)

// token is in every secret of these tests.
const token = "t0ps3cret"

// service has the settings of an HTTP receiver, and its server's success response.
type service struct {
	settings string
	status   int
	reply    string
}

var services = map[string]service{
	"webhook": {`{url: "URL/hook/TOKEN", secret: TOKEN}`, 204, ""},
	"slack":   {`{url: "URL/services/TOKEN"}`, 200, "ok"},
	"dingtalk": {`{url: "URL/robot/send?access_token=TOKEN", secret: SECTOKEN, keyword: 对账}`, 200,
		`{"errcode":0,"errmsg":"ok"}`},
	"feishu":       {`{url: "URL/hook/TOKEN", secret: TOKEN}`, 200, `{"code":0,"msg":"success"}`},
	"wecom":        {`{url: "URL/send?key=TOKEN"}`, 200, `{"errcode":0}`},
	"pagerduty":    {`{url: "URL/v2/enqueue", key: TOKEN}`, 202, `{"status":"success"}`},
	"alertmanager": {`{url: "URL/TOKEN"}`, 200, ""},
}

func parseReceiver(t *testing.T, kind, settings string) *config.Receiver {
	t.Helper()
	text := fmt.Sprintf("receivers: {r: {%s: %s, limit: 1000/s}}", kind, strings.ReplaceAll(settings, "TOKEN", token))
	topology, err := config.Parse("topology.yaml", []byte(text))
	require.NoError(t, err)
	return topology.Receivers[0]
}

func newSender(t *testing.T, kind, settings string) Sender {
	t.Helper()
	sender, err := New(parseReceiver(t, kind, settings))
	require.NoError(t, err)
	if s, isHTTP := sender.(*httpSender); isHTTP {
		s.retryDelay = 2 * time.Millisecond // This still gives a retry a new millisecond timestamp.
	}
	return sender
}

// newSenderForURL returns a sender for services[kind], with address as its base URL.
func newSenderForURL(t *testing.T, kind, address string) Sender {
	return newSender(t, kind, strings.ReplaceAll(services[kind].settings, "URL", address))
}

// startStubServer returns a sender and its server, which accepts every request.
func startStubServer(t *testing.T, kind string) (Sender, *servers.Webhook) {
	stub := servers.StartWebhook(t)
	stub.SetStatus(services[kind].status)
	stub.SetReply(services[kind].reply)
	return newSenderForURL(t, kind, stub.URL), stub
}

func captureRequest(t *testing.T, kind string, m *Message) servers.Request {
	t.Helper()
	s, stub := startStubServer(t, kind)
	require.NoError(t, s.Send(t.Context(), m))
	require.Len(t, stub.ListRequests(), 1)
	return stub.ListRequests()[0]
}

func newMessage() *Message {
	return &Message{
		ID: "msg_1", Type: CaseOpened, Time: time.Unix(1700000000, 0).UTC(),
		Kind: KindCases, Team: "payments", Rule: "settle",
		Summary: "settle: 2 cases opened", Lines: []string{"key A", "key B"}, Count: 2, OpenCount: 2,
		TotalAmount: decimal.FromInt(30), Link: "http://console.test/cases",
	}
}

const messageText = `settle: 2 cases opened\n- key A\n- key B\nhttp://console.test/cases`

func decodeJSON[T any](t *testing.T, body string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(body), &value), body)
	return value
}

func requireRetryable(t *testing.T, err error) {
	t.Helper()
	require.Error(t, err)
	require.False(t, retry.IsPermanent(err), err)
}

func requirePermanent(t *testing.T, expectedText string, err error) {
	t.Helper()
	require.EqualError(t, err, expectedText)
	require.True(t, retry.IsPermanent(err), err)
}
