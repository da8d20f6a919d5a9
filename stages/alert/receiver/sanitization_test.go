package receiver

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func TestErrorsAndPreviewsContainNoSecret(t *testing.T) {
	t.Parallel()
	newEchoHandler := func(status int, bodyFormat string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("Location", "%zz"+r.URL.String())
			w.WriteHeader(status)
			fmt.Fprintf(w, bodyFormat, r.URL.String()+string(body))
		}
	}
	handlersByFailure := map[string]http.HandlerFunc{
		"error page":         newEchoHandler(500, "%s"),
		"rejection":          newEchoHandler(400, "%s"),
		"error code":         newEchoHandler(400, `{"errcode":7,"code":7,"errmsg":%q}`),
		"invalid redirect":   newEchoHandler(302, "%s"),
		"connection refused": nil,
		"another protocol": func(w http.ResponseWriter, r *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			fmt.Fprintf(conn, "%s\r\n\r\n", r.URL)
			_ = conn.Close()
		},
	}
	for kind, service := range services {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			settings := parseReceiver(t, kind, strings.ReplaceAll(service.settings, "URL", "http://127.0.0.1:1"))
			require.NotContains(t, RenderPreview(settings, newMessage()), token)
			for failure, handler := range handlersByFailure {
				address := "http://" + servers.ReserveAddress(t)
				if handler != nil {
					server := httptest.NewServer(handler)
					defer server.Close()
					address = server.URL
				}
				err := newSenderForURL(t, kind, address).Send(t.Context(), newMessage())
				require.Error(t, err, failure)
				require.NotContains(t, fmt.Sprintf("%v %#v", err, err), token, failure)
			}
		})
	}
}

func TestErrorForInvalidSecretOmitsItsValue(t *testing.T) {
	t.Setenv("NO_SCHEME", "hooks.test/"+token)
	t.Setenv("BAD_KEY", "whsec_!"+token)
	t.Setenv("EMPTY", "\n")
	for settings, expected := range map[string]string{
		`{url: "${NO_SCHEME}"}`:                             "does not start with http",
		`{url: "http://127.0.0.1:1", secret: "${BAD_KEY}"}`: "not base64",
		`{url: "http://127.0.0.1:1", secret: "${EMPTY}"}`:   "is empty",
		`{url: "http://127.0.0.1:1/TOKEN/${NOT_SET}"}`:      "NOT_SET is not set",
	} {
		_, err := New(parseReceiver(t, "webhook", settings))
		require.ErrorContains(t, err, expected)
		require.NotContains(t, err.Error(), token)
	}
}

var adversarialTexts = []string{
	`<!channel> <@U1> <at user_id="all">all</at> @all @everyone`, "a\r\nBcc: x@example.test\r\n\r\n.\r\nQUIT",
	"=?utf-8?b?eA==?=",
	strings.Repeat("账", 34_000), strings.Repeat("<&", 50_000), strings.Repeat("😀\xff", 20_000),
}

// newMaxSizeMessage returns the largest message that the group stage can build from text.
func newMaxSizeMessage(text string) *Message {
	m := newMessage()
	m.Summary, m.Lines = TruncateLine(text, 600), nil
	for range 10 {
		m.Lines = append(m.Lines, TruncateLine(text, 400))
	}
	return m
}

// collectStrings adds the strings in a JSON value to byKey, under their member names.
func collectStrings(value any, key string, byKey map[string]string) map[string]string {
	switch value := value.(type) {
	case string:
		byKey[key] = value
	case []any:
		collectStrings(value[0], key, byKey)
	case map[string]any:
		for key, member := range value {
			collectStrings(member, key, byKey)
		}
	}
	return byKey
}

func TestUserDataIsEscapedAndTruncated(t *testing.T) {
	for kind, limit := range map[string]struct {
		field string
		bytes int
	}{
		"slack": {"text", 3000}, "dingtalk": {"content", 20_000}, "feishu": {"text", 20_000}, "wecom": {"content", 2048},
		"pagerduty": {"summary", 1024}, "alertmanager": {"description", 20_000},
	} {
		for _, text := range adversarialTexts {
			body := captureRequest(t, kind, newMaxSizeMessage(text)).Body
			require.Less(t, len(body), 20_000, kind)
			stringsByKey := collectStrings(decodeJSON[any](t, body), "", map[string]string{})
			require.NotEmpty(t, stringsByKey[limit.field], kind)
			require.LessOrEqual(t, len(stringsByKey[limit.field]), limit.bytes, kind)
			require.Contains(t, body, newMessage().Link, kind)
			for _, value := range stringsByKey {
				require.NotContains(t, value, "<", kind)
				require.NotContains(t, value, "@", kind)
			}
		}
	}
}

func TestUserDataCannotInjectEmailHeaders(t *testing.T) {
	server := servers.StartMailServer(t, servers.MailOptions{})
	for i, text := range adversarialTexts {
		require.NoError(t, newEmailSender(t, server, "tls: none").Send(t.Context(), newMaxSizeMessage(text)))
		actual := server.ListMails()[i].Text
		header, subject, body := parseEmail(t, actual)
		require.Len(t, header, 9)
		require.True(t, utf8.ValidString(subject+body))
		require.NotEqual(t, "[Tallygate] x", subject)
		require.Contains(t, body, newMessage().Link)
		for line := range strings.Lines(actual) {
			require.LessOrEqual(t, len(line), 998)
		}
	}
}

func FuzzTruncateLine(f *testing.F) {
	for _, text := range adversarialTexts {
		f.Add(text, uint8(20))
	}
	f.Fuzz(func(t *testing.T, text string, extraBytes uint8) {
		maxBytes := int(extraBytes) + len("…")
		truncated := TruncateLine(text, maxBytes)
		require.True(t, len(truncated) <= maxBytes && utf8.ValidString(truncated), "%q", truncated)
		require.NotContains(t, truncated, "\n")
		require.Equal(t, truncated, TruncateLine(truncated, maxBytes))
	})
}
