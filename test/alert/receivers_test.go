//go:build real

package alert_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"mime/quotedprintable"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
	"tallygate/test/servers"
)

// token is in every receiver's secrets.
const token = "t0ps3cret"

// services has the settings, the success response and the default limits of each HTTP receiver.
var services = map[string]struct {
	settings, reply      string
	status, maxBodyBytes int
	minInterval          time.Duration
}{
	"webhook":      {`{url: "URL/TOKEN", secret: TOKEN}`, "", 200, 20_000, time.Second / 10},
	"slack":        {`{url: "URL/TOKEN"}`, "ok", 200, 20_000, time.Second},
	"dingtalk":     {`{url: "URL?access_token=TOKEN", secret: TOKEN}`, `{"errcode":0}`, 200, 20_000, time.Minute / 20},
	"feishu":       {`{url: "URL/TOKEN", secret: TOKEN}`, `{"code":0}`, 200, 20_000, time.Minute / 100},
	"wecom":        {`{url: "URL?key=TOKEN"}`, `{"errcode":0}`, 200, 2048 + 200, time.Minute / 20},
	"pagerduty":    {`{url: "URL", key: TOKEN}`, "", 202, 20_000, time.Minute / 120},
	"alertmanager": {`{url: "URL/TOKEN"}`, "", 200, 20_000, time.Second / 10},
}

const emailMinInterval = time.Minute / 10

// stubServers has one receiver of each kind, all in one team. Only their rate limits cause batching.
type stubServers struct {
	webhooks map[string]*servers.Webhook
	mail     *servers.MailServer
	topology string
}

func startStubServers(t *testing.T) *stubServers {
	s := &stubServers{webhooks: map[string]*servers.Webhook{}, mail: servers.StartMailServer(t, servers.MailOptions{})}
	s.topology = fmt.Sprintf(`
teams: {payments: {receivers: [email, %s]}}
receivers:
  email: {email: {server: "%s", tls: none, from: a@example.test, to: [b@example.test]}, group_every: 0s}
`, strings.Join(slices.Collect(maps.Keys(services)), ", "), s.mail.Address)
	for kind, service := range services {
		webhook := servers.StartWebhook(t)
		webhook.SetStatus(service.status)
		webhook.SetReply(service.reply)
		s.webhooks[kind] = webhook
		settings := strings.NewReplacer("URL", webhook.URL, "TOKEN", token).Replace(service.settings)
		s.topology += fmt.Sprintf("  %s: {%[1]s: %s, group_every: 0s}\n", kind, settings)
	}
	return s
}

// listAcceptedRequests returns the successful requests by receiver kind.
func (s *stubServers) listAcceptedRequests() map[string][]servers.Request {
	requestsByKind := map[string][]servers.Request{"email": nil}
	for _, mail := range s.mail.ListMails() {
		_, body, _ := strings.Cut(mail.Text, "\n\n")
		text, _ := io.ReadAll(quotedprintable.NewReader(strings.NewReader(body)))
		requestsByKind["email"] = append(requestsByKind["email"], servers.Request{Time: mail.Time, Body: string(text)})
	}
	for kind, webhook := range s.webhooks {
		requestsByKind[kind] = slices.DeleteFunc(webhook.ListRequests(), func(r servers.Request) bool {
			return r.Status != services[kind].status
		})
	}
	return requestsByKind
}

var openedCountPattern = regexp.MustCompile(`: (\d+) cases? opened`)

// countOpenedCases sums the case counts in the requests' summaries. It ignores Alertmanager refreshes, by message ID.
func countOpenedCases(requests []servers.Request) (sum int) {
	seen, idPattern := map[string]bool{}, regexp.MustCompile(`"notice":"\w+"`)
	for _, request := range requests {
		messageID := idPattern.FindString(request.Body)
		if match := openedCountPattern.FindStringSubmatch(request.Body); match != nil && !seen[messageID] {
			count, _ := strconv.Atoi(match[1])
			sum, seen[messageID] = sum+count, messageID != ""
		}
	}
	return sum
}

func (s *stubServers) waitForCases(t *testing.T, count int) map[string][]servers.Request {
	for kind := range s.listAcceptedRequests() {
		servers.WaitUntil(t, fmt.Sprint(kind, " to receive ", count, " cases"), func() bool {
			return countOpenedCases(s.listAcceptedRequests()[kind]) >= count
		})
	}
	return s.listAcceptedRequests()
}

// This test does not run in parallel, because it measures time. Two rules and two workers share each rate limit.
func TestAlertStormRespectsRateLimitsAndCountsEveryCase(t *testing.T) {
	const caseCount, burstCount = 50_000, 50
	duration := 10 * time.Second
	if isFullSize {
		duration = time.Minute
	}
	s := startStubServers(t)
	f := newFixture(t, `%s
rules:
  even: {sides: {pay: {key: row.no, filter: row.amount == 1}, ledger: {key: row.no}}, grace: 1s}
  odd: {sides: {pay: {key: row.no, filter: row.amount == 2}, ledger: {key: row.no}}, grace: 1s}`, s.topology)
	first := f.startRoles()
	second := f.startRoles("alert")
	for _, p := range []*servers.Process{first, second} {
		p.WaitForLog(t, "joined stage=alert partitions=1")
		p.WaitForLog(t, "joined stage=group partitions=1")
	}

	ticker := time.NewTicker(duration / burstCount)
	defer ticker.Stop()
	for burst := range burstCount {
		var rows []*kgo.Record
		for i := range caseCount / burstCount {
			rows = append(rows, f.newRow("pay", fmt.Sprint(burst, "-", i), fmt.Sprint(1+i%2)))
		}
		<-ticker.C
		f.produceRecords(rows...)
	}
	endTime := time.Now()
	for kind, requests := range s.waitForCases(t, caseCount) {
		require.Equal(t, caseCount, countOpenedCases(requests), kind)
		for i, request := range requests[1:] {
			minInterval := cmp.Or(services[kind].minInterval, emailMinInterval)
			require.GreaterOrEqual(t, request.Time.Sub(requests[i].Time), minInterval, kind)
		}
		latency := requests[len(requests)-1].Time.Sub(endTime).Round(time.Second)
		t.Logf("%s received %d messages; the last arrived %s after the last change", kind, len(requests), latency)
	}
	require.Len(t, runListCommand[caseindex.CaseView](f, "cases", "list"), caseCount)
}

func TestUserDataIsEscapedAndSecretsAreRedacted(t *testing.T) {
	t.Parallel()
	s := startStubServers(t)
	f := newFixture(t, `%s
rules: {settle: {sides: {pay: {key: row.no, map: {memo: row.memo}}, ledger: {key: row.no}}, grace: 1s}}`, s.topology)
	for _, webhook := range s.webhooks {
		webhook.SetStatus(http.StatusServiceUnavailable)
		webhook.SetReply("no such token: " + token)
	}
	p := f.startRoles()
	keys := []string{"<!channel>", `<at user_id="all">`, "=1+1", strings.Repeat("账", 300)}
	for _, key := range keys {
		value := fmt.Appendf(nil, `{"id":%q,"no":%[1]q,"amount":1,"memo":%q}`, key, key+strings.Repeat("账", 34_000))
		f.produceRecords(&kgo.Record{Topic: f.prefix + "-pay", Value: value})
	}

	var output []string
	for kind, webhook := range s.webhooks {
		p.WaitForLog(t, `delivery failed; retrying" receiver=`+kind)
		failed := f.runCommand("receivers", "test", kind, "--server", "http://"+f.consoleAddress)
		require.Equal(t, 1, failed.ExitCode)
		require.Contains(t, failed.Stderr, "HTTP 503")
		webhook.SetReply(services[kind].reply)
		webhook.SetStatus(services[kind].status)
		output = append(output, failed.Stderr, f.mustRunCommand("receivers", "test", kind, "--preview"),
			f.mustRunCommand("receivers", "test", kind, "-o", "json"))
	}
	for kind, requests := range s.waitForCases(t, len(keys)) {
		for _, request := range requests {
			require.LessOrEqual(t, len(request.Body), cmp.Or(services[kind].maxBodyBytes, 20_000), kind)
			if kind != "webhook" && kind != "email" { // These have no mentions, so their text is not escaped.
				require.NotRegexp(t, `<|\\u003c`, request.Body, kind)
			}
		}
	}
	csv := f.mustRunCommand("cases", "export")
	require.Contains(t, csv, ",'=1+1,")
	for _, c := range runListCommand[caseindex.CaseView](f, "cases", "list") {
		output = append(output, f.getConsolePath("/api/v1/cases/"+c.ID))
	}
	output = append(output, csv, p.ReadLog(), f.getConsolePath("/metrics"), f.getConsolePath("/api/v1/receivers"),
		f.mustRunCommand("status"), f.readAlertTopics())
	for _, text := range output {
		require.NotContains(t, text, token)
	}
}

// readAlertTopics returns the concatenated record values of the alert role's internal topics.
func (f *fixture) readAlertTopics() (text string) {
	client := kafka.NewClient(f.t, kgo.ConsumeRegex(), kgo.ConsumeTopics("^"+f.prefix+`\.(notices|deliveries|history)`))
	servers.WaitUntil(f.t, "the alert role's records", func() bool {
		ctx, cancel := context.WithTimeout(f.t.Context(), time.Second)
		defer cancel()
		records := client.PollFetches(ctx).Records()
		for _, record := range records {
			text += string(record.Value)
		}
		return len(records) == 0 && strings.Contains(text, event.DeliverySucceeded)
	})
	return text
}
