package main

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/cli"
	"tallygate/internal/kafka/embedded"
	"tallygate/test/servers"
)

const sharedSections = `receivers: {first: {webhook: "${HOOK_URL}"}, second: {webhook: "${HOOK_URL}"}}
teams: {payments: {receivers: [first, second]}, billing: {receivers: [first, second]}}
gate:
  listen: %s
  topics:
    usage: {team: billing, mode: quarantine, fields: {cost: {type: int, rule: row.cost > 0}}}
    unowned: {fields: {cost: {type: int, rule: row.cost > 0}}}
sources: {psp: {file: csv}, pay: {topic: pay, id: row.id}}
rules:
  modest: {team: payments, sides: {pay: {key: row.no}}, check: sum(pay.amount) < 100, grace: 0s}
  settled: {team: billing, sides: {psp: {key: row.no}}, check: count(psp) == 1}
`

const consoleSection = `console:
  listen: %s
  tokens:
    viewer: {token: the-token-of-viewer}
    payments: {token: the-token-of-payments, role: member, teams: payments}
    billing: {token: the-token-of-billing, role: member, teams: billing}
    admin: {token: the-token-of-admin, role: admin}
`

// installation runs all roles with token authentication. The working directory contains the server's configuration,
// server.yaml; the client's, topology.yaml, which has no kafka section; and direct.yaml, which has no console section.
type installation struct {
	t         *testing.T
	serverURL string
	// producer writes through the gate.
	producer *kgo.Client
	webhook  *servers.Webhook
}

func startInstallation(t *testing.T) *installation {
	broker, err := embedded.Open("")
	require.NoError(t, err)
	t.Cleanup(broker.Close)
	gateAddress, consoleAddress := servers.FormatAddress(servers.ReservePorts(t, 3)), servers.ReserveAddress(t)
	clientConfig := fmt.Sprintf(sharedSections, gateAddress)
	directConfig := clientConfig + fmt.Sprintf("kafka: {brokers: [%s]}\n", broker.Address)
	serverConfig := directConfig + fmt.Sprintf(consoleSection, consoleAddress)
	t.Chdir(writeFiles(t, "topology.yaml", clientConfig, "direct.yaml", directConfig, "server.yaml", serverConfig))
	newClient := func(address string) *kgo.Client {
		client, err := kgo.NewClient(kgo.SeedBrokers(address))
		require.NoError(t, err)
		t.Cleanup(client.Close)
		return client
	}
	_, err = kadm.NewClient(newClient(broker.Address)).CreateTopics(t.Context(), 1, 1, nil, "usage", "unowned", "pay")
	require.NoError(t, err)

	webhook := servers.StartWebhook(t)
	t.Setenv("HOOK_URL", webhook.URL)
	ctx, cancel := context.WithCancel(t.Context())
	var server sync.WaitGroup
	server.Go(func() { cli.Run(ctx, []string{"run", "-f", "server.yaml"}, demoFiles, t.Output(), t.Output()) })
	t.Cleanup(func() {
		cancel()
		server.Wait()
	})
	i := &installation{t, "http://" + consoleAddress, newClient(gateAddress), webhook}
	i.waitForOutput("viewer", "apply history", "run")
	servers.WaitUntil(t, "the gate to be ready", func() bool {
		response, err := http.Get(i.serverURL + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	return i
}

func (i *installation) runWithToken(tokenName, command string) (int, string) {
	i.t.Setenv("TALLYGATE_TOKEN", "the-token-of-"+tokenName)
	return runCommand(i.t, append(strings.Fields(command), "--server", i.serverURL)...)
}

func (i *installation) requireResult(tokenName, command string, expectedCode int, expectedText string) string {
	i.t.Helper()
	exitCode, output := i.runWithToken(tokenName, command)
	require.Equal(i.t, expectedCode, exitCode, "%s as %s: %s", command, tokenName, output)
	require.Contains(i.t, output, expectedText, "%s as %s", command, tokenName)
	return output
}

func (i *installation) waitForOutput(tokenName, command, expectedText string) (output string) {
	servers.WaitUntil(i.t, command+" to print "+expectedText, func() bool {
		var exitCode int
		exitCode, output = i.runWithToken(tokenName, command)
		return exitCode == 0 && strings.Contains(output, expectedText)
	})
	return output
}

func (i *installation) produceRecord(topic, value string) {
	record := &kgo.Record{Topic: topic, Value: []byte(value)}
	require.NoError(i.t, i.producer.ProduceSync(i.t.Context(), record).FirstErr())
}

func (i *installation) editClientFile(old, replacement string) {
	text, err := os.ReadFile("topology.yaml")
	require.NoError(i.t, err)
	require.Contains(i.t, string(text), old)
	edited := strings.Replace(string(text), old, replacement, 1)
	require.NoError(i.t, os.WriteFile("topology.yaml", []byte(edited), 0o600))
}

// decodeIDs returns the id field of each JSON line in output.
func decodeIDs(t *testing.T, output string) (ids []string) {
	for _, item := range servers.DecodeJSONLines[struct{ ID string }](t, output) {
		ids = append(ids, item.ID)
	}
	return ids
}

func TestRemoteCommandsAreAuthorizedByTokenRole(t *testing.T) {
	runInSubprocess(t, func() {
		i := startInstallation(t)
		i.produceRecord("usage", `{"cost":-1}`)
		i.produceRecord("pay", `{"id":1,"no":"A","amount":70}`)
		require.NoError(t, os.WriteFile("day.csv", []byte("no,amount\nA,70\n"), 0o600))
		violationID := decodeIDs(t, i.waitForOutput("viewer", "violations list -o json", `"id"`))[0]
		i.waitForOutput("viewer", "violations stats", "0.00%")

		for _, step := range []struct{ allowedToken, deniedToken, command, expected string }{
			{"viewer", "nobody", "violations show " + violationID, `"cost":-1`},
			{"viewer", "nobody", "violations quarantined --team billing", "held"},
			{"admin", "billing", "violations redrive --topic usage --force", "redriven"},
			{"admin", "billing", "import psp day.csv --through 2020-01-02", "day.csv: 1 rows imported"},
			{"admin", "billing", "import psp day.csv --through 2020-01-02", "0 rows added"},
			{"admin", "payments", "stages limit map 5000", "limited to 5000"},
			{"admin", "payments", "tap filter --from 0 --exit", `"amount":70`},
			{"admin", "payments", "tap match --clocks --count 1", `"entry"`},
			{"admin", "payments", "validate --live", "is valid"},
			{"viewer", "nobody", "apply export", "modest"},
			{"payments", "billing", "replay --apply --rule modest", "Version 2 is live"},
		} {
			exitCode, output := i.runWithToken(step.deniedToken, step.command)
			require.Equal(t, 2, exitCode, step.command)
			require.Regexp(t, "not allowed|TALLYGATE_TOKEN", output, step.command)
			i.requireResult(step.allowedToken, step.command, 0, step.expected)
		}
		i.requireResult("viewer", "status", 0, "limited to 5000")
		i.requireResult("admin", "sources pause pay", 2, "pay is not captured from a database server")
		i.requireResult("admin", "import pay day.csv --through now", 2, "pay is not a file source")
		i.requireResult("viewer", "violations list --since soon", 2, "since")

		i.produceRecord("usage", `{"cost":0}`)
		i.waitForOutput("viewer", "violations quarantined", "held")
		i.requireResult("payments", "violations redrive --topic usage", 2, "belongs to team billing")
		i.requireResult("billing", "violations redrive --topic usage", 1, "0 redriven. 1 still violate a rule")

		i.editClientFile("< 100", "< 50")
		i.requireResult("viewer", "apply diff", 0, "< 50")
		for _, command := range []string{"replay --rule modest", "apply"} {
			i.requireResult("billing", command, 2, "rule modest belongs to team payments")
		}
		i.requireResult("payments", "replay --rule modest", 0, "1 cases would open")
		i.requireResult("payments", "apply --base 1", 2, "this was an edit of version 1")
		i.requireResult("payments", "apply --wait --by somebody", 0, "Version 3 is live")
		i.requireResult("payments", "apply rollback --by somebody", 0, "Published version 4")
		i.requireResult("payments", "apply revert 4 --dry-run", 0, "< 50")
		history := i.requireResult("viewer", "apply history", 0, "")
		require.Regexp(t, `3 +\S+ +payments +apply\n4 +\S+ +payments +rollback`, history)
	})
}

func TestActionsThatBypassTokensAreRecordedAsUnauthenticated(t *testing.T) {
	runInSubprocess(t, func() {
		i := startInstallation(t)
		const addSilence = "silences add rule=modest --for 1h --reason test --by director -o json -f "
		exitCode, output := runCommand(t, strings.Fields(addSilence+"server.yaml")...)
		require.Zero(t, exitCode, output)
		require.Contains(t, output, `"by":"unauthenticated"`)

		servers.WaitUntil(t, "the same result for a file without the console section", func() bool {
			_, output := runCommand(t, strings.Fields(addSilence+"direct.yaml")...)
			return strings.Contains(output, `"by":"unauthenticated"`)
		})
		exitCode, output = runCommand(t, strings.Fields("replay --apply --by director -f direct.yaml")...)
		require.Zero(t, exitCode, output)
		require.Regexp(t, `2 +\S+ +unauthenticated +replay`, i.requireResult("viewer", "apply history", 0, ""))
	})
}

func TestUnreadColumnsAreRedactedExceptForAdmin(t *testing.T) {
	runInSubprocess(t, func() {
		i := startInstallation(t)
		const email = "ann@example.test"
		i.produceRecord("usage", `{"email":"`+email+`","cost":-1}`)
		i.produceRecord("unowned", `{"email":"`+email+`","cost":-2}`)
		i.produceRecord("pay", `{"id":1,"no":"A","amount":700,"email":"`+email+`"}`)
		// The map stage fails, and its dead letter contains all columns.
		i.produceRecord("pay", `{"id":2,"no":"B","email":"`+email+`"}`)
		// The filter stage fails, because the id is missing.
		i.produceRecord("pay", `{"no":"C","amount":5,"email":"`+email+`"}`)
		i.produceRecord("pay", `"`+email+`"`)
		i.waitForOutput("viewer", "cases list", "600")
		i.waitForOutput("admin", "violations list --topic usage", "-1")
		i.waitForOutput("admin", "violations list --topic unowned", "-2")
		var deadLetterIDs []string
		servers.WaitUntil(t, "three dead letters", func() bool {
			deadLetterIDs = decodeIDs(t, i.waitForOutput("viewer", "dead-letters list -o json", `"id"`))
			return len(deadLetterIDs) == 3
		})

		commands := []string{"trace A", "trace B", "violations list --topic usage", "violations list --topic unowned"}
		for _, id := range deadLetterIDs {
			commands = append(commands, "dead-letters show "+id)
		}
		var viewerOutput string
		for _, command := range commands {
			i.requireResult("admin", command+" -o json", 0, email)
			for _, tokenName := range []string{"viewer", "payments"} {
				output := i.requireResult(tokenName, command+" -o json", 0, "")
				require.NotContains(t, output, email, "%s as %s", command, tokenName)
				require.NotContains(t, output, `"input"`, "the input is the whole record in base64")
				viewerOutput += output
			}
		}
		for _, expected := range []string{
			`"after":{"amount":700,"id":1,"no":"A"}`, `"after":{"id":2,"no":"B"}`,
			`"record":{"amount":5,"no":"C"}`, `{…, \"cost\":-1}`,
		} {
			require.Contains(t, viewerOutput, expected)
		}
		require.NotContains(t, viewerOutput, `\"cost\":-2`)
	})
}

func TestEndingSilenceListsSuppressedNotifications(t *testing.T) {
	runInSubprocess(t, func() {
		i := startInstallation(t)
		silenceJSON := i.requireResult("admin", "silences add receiver=* --for 1h --reason test -o json", 0, "")
		silenceID := decodeIDs(t, silenceJSON)[0]
		i.produceRecord("pay", `{"id":1,"no":"A","amount":101}`)
		i.produceRecord("pay", `{"id":2,"no":"B","amount":102}`)
		i.produceRecord("usage", `{"cost":-1}`)
		i.produceRecord("usage", `{"cost":-2}`)
		i.waitForOutput("viewer", "silences show "+silenceID, "Suppressed cases: 2")
		i.waitForOutput("viewer", "silences show -o json "+silenceID, `"count":2}`)
		i.produceRecord("pay", `{"id":1,"no":"A","amount":5100}`)
		i.produceRecord("pay", `{"id":2,"no":"B","amount":1}`)
		i.waitForOutput("viewer", "silences show "+silenceID, "5000")
		i.waitForOutput("viewer", "silences show "+silenceID, "resolved")

		output := i.requireResult("admin", "silences end "+silenceID, 0,
			"Suppressed cases: 2. Still open, and notified when the silence ends: 1.")
		require.Regexp(t,
			`(?s)modest +A +open +5000\n.*modest +B +resolved +2\n.*violation +usage cost row.cost > 0 +2\n`, output)
		require.Contains(t, i.webhook.WaitForRequest(t, "case.opened").Body, "key A is off by 5000 and fails")
	})
}
