//go:build real

package ingest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

var pipelineRoles = []string{"ingest", "filter", "map", "match"}

type caseRecord struct{ ID, Rule, Key, State, Difference string }

// listCases returns "key state difference" for every case that rule has opened.
func (o *topicObserver) listCases(rule string) (descriptions []string) {
	for record := range maps.Values(o.casesByID) {
		if record.Rule == rule {
			descriptions = append(descriptions, record.Key+" "+record.State+" "+record.Difference)
		}
	}
	slices.Sort(descriptions)
	return descriptions
}

// requireCases waits until the total and resolved case counts reach those of expected, and then compares the cases.
func (o *topicObserver) requireCases(rule string, expected ...string) {
	o.t.Helper()
	countResolved := func(descriptions []string) int { return strings.Count(strings.Join(descriptions, ""), " resolved ") }
	o.waitUntil(fmt.Sprint("the cases ", expected), func() bool {
		return len(o.listCases(rule)) >= len(expected) && countResolved(o.listCases(rule)) >= countResolved(expected)
	})
	require.ElementsMatch(o.t, expected, o.listCases(rule))
}

const (
	createPayAndLedger = `CREATE TABLE pay (id INT PRIMARY KEY, no INT, amount DECIMAL(12,2), KEY (no));
		CREATE TABLE ledger LIKE pay`
	// bookedRuleFormat takes the options of the sources pay and ledger, and the rule's grace period.
	bookedRuleFormat = "sources: {pay: {%s}, ledger: {%s}}\n" +
		"rules: {booked: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: %s}}\n"
)

// newBookingLoad alternates between a payment and its ledger entry, and omits every hundredth entry.
func newBookingLoad(firstID int) func(counter int) string {
	return func(counter int) string {
		id := firstID + (counter+1)/2
		if counter%2 == 1 {
			return fmt.Sprintf("INSERT INTO pay VALUES (%d, %[1]d, 1.10)", id)
		}
		return fmt.Sprintf("INSERT INTO ledger SELECT %d, %[1]d, 1.10 FROM DUAL WHERE %[1]d %% 100 > 0", id)
	}
}

// requireMissingEntryCases inserts a sentinel payment and waits for its case. It then expects one case for each
// payment without a ledger entry.
func (f *fixture) requireMissingEntryCases() {
	f.runSQL("INSERT INTO pay VALUES (0, 0, 1.10)")
	f.waitUntil("the sentinel case", func() bool { return slices.Contains(f.listCases("booked"), "0 open 1.10") })
	var expected []string
	for _, row := range f.runSQL("SELECT no FROM pay WHERE no NOT IN (SELECT no FROM ledger)") {
		expected = append(expected, row[0]+" open 1.10")
	}
	require.Greater(f.t, len(expected), 3)
	f.requireCases("booked", expected...)
}

func (f *fixture) waitForChanges(changeCount int) {
	changeCount += len(f.changes)
	f.waitUntil("more changes", func() bool { return len(f.changes) >= changeCount })
}

func TestFailoverUnderLoadOpensExactlyTheExpectedCases(t *testing.T) {
	for _, version := range flavors {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Version: version}))
			primary, replica := f.db, startReplica(t, version, f.db)
			f.runSQL(createPayAndLedger + "; CREATE USER reader; GRANT ALL ON *.* TO reader")
			waitForReplica(t, version, replica, primary)
			url := "mysql://reader@" + primary.GetAddress() + "?failover=" + replica.GetAddress()
			f.writeTopology("databases: {shop: {url: '" + url + "'}}\n" +
				fmt.Sprintf(bookedRuleFormat, "table: $S.pay", "table: $S.ledger", "3s"))
			worker := f.startRoles(pipelineRoles...)
			f.waitForCatchUp("ledger")

			stop := f.startLoad(primary, newBookingLoad(0))
			f.waitForChanges(600)
			// Make capture lag, so that it must read the primary's last changes from the replica.
			worker.Suspend(t)
			maxID := f.runSQL("SELECT MAX(id) FROM pay")[0][0]
			leadQuery := fmt.Sprintf("SELECT id FROM %s.pay WHERE id > %s + 150", f.name, maxID)
			for _, session := range primary.RunSQL(t, "SELECT ID FROM information_schema.PROCESSLIST WHERE USER = 'reader'") {
				primary.RunSQL(t, "KILL "+session[0])
			}
			servers.WaitUntil(t, "the replica to lead the capture", func() bool { return len(replica.RunSQL(t, leadQuery)) > 0 })
			primary.Kill()
			stop()
			worker.Resume(t)
			replica.RunSQL(t, "STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF")
			f.db = replica
			stop = f.startLoad(replica, newBookingLoad(1_000_000))
			f.waitForChanges(600)
			stop()
			f.requireMissingEntryCases()
			f.requireRowsCaptured("pay", "pay", "id", "no", "amount")
			require.Zero(t, f.lateChangeCount)
		})
	}
}

// The snapshot of ledger lasts longer than the grace period, while both tables receive writes.
func TestSlowSnapshotOpensNoFalseCase(t *testing.T) {
	t.Parallel()
	f := newFixture(t, sharedServers[servers.MySQL84]())
	f.runSQL(createPayAndLedger)
	f.insertRows("pay", 3000, "i, i, 1.10")
	f.runSQL("INSERT INTO ledger SELECT * FROM pay WHERE id % 1000 > 0")
	// The rule and its sources are added to a running pipeline.
	f.writeTopology("databases: {shop: {url: '$URL'}}")
	f.startRoles(pipelineRoles...).WaitForLog(t, "following the published topology")
	topology := "databases: {shop: {url: '$URL'}, books: {url: '$URL'}}\n" +
		fmt.Sprintf(bookedRuleFormat, "database: shop, table: $S.pay", "database: books, table: $S.ledger", "3s")
	stop := f.startLoad(f.db, newBookingLoad(10_000))
	f.writeTopology(topology)
	f.requireCommand("apply")
	f.requireCommand("sources", "limit", "ledger", "700")
	f.waitForCatchUp("ledger")
	f.requireCommand("apply", "--wait")
	stop()
	f.requireMissingEntryCases()
}

func TestSnapshotAfterGapResolvesAndOpensCases(t *testing.T) {
	t.Parallel()
	f := newFixture(t, sharedServers[servers.MySQL84]())
	f.runSQL(createPayAndLedger + `; INSERT INTO pay VALUES (1, 1, 1), (2, 2, 2), (3, 3, 3), (4, 4, 4);
		INSERT INTO ledger VALUES (1, 1, 1), (2, 2, 2), (3, 3, 3.5), (4, 4, 4.5)`)
	f.writeTopology("databases: {shop: {url: '$URL'}}\n" +
		fmt.Sprintf(bookedRuleFormat, "table: $S.pay", "table: $S.ledger", "1s"))
	f.startRoles(pipelineRoles...)
	f.requireCases("booked", "3 open -0.50", "4 open -0.50")
	f.runSQL("TRUNCATE ledger; INSERT INTO ledger VALUES (7, 1, 1), (3, 3, 3), (4, 4, 4.5)")
	f.waitForCause("ledger", "TRUNCATE")
	f.requireCommand("sources", "snapshot", "ledger")
	f.requireCases("booked", "2 open 2.00", "3 resolved -0.50", "4 open -0.50")
}

func TestInitialCasesAndGapAreNotified(t *testing.T) {
	t.Parallel()
	f, webhook := newFixture(t, sharedServers[servers.MySQL84]()), servers.StartWebhook(t)
	f.runSQL(createPayAndLedger + `; ALTER TABLE ledger PARTITION BY RANGE (id)
		(PARTITION old VALUES LESS THAN (101), PARTITION recent VALUES LESS THAN MAXVALUE)`)
	f.insertRows("pay", 500, "i, i, 1")
	f.runSQL("INSERT INTO ledger SELECT * FROM pay WHERE id <= 200")
	f.writeTopology("databases: {shop: {url: '$URL'}}\nreceivers: {hook: {webhook: {url: '" + webhook.URL + "'}}}\n" +
		fmt.Sprintf(bookedRuleFormat, "table: $S.pay", "table: $S.ledger, stalled_after: 5s, purge: row.id < 100", "1s"))
	f.startRoles(append([]string{"alert"}, pipelineRoles...)...)
	webhook.WaitForRequest(t, "case.initial", "300 old faults")

	// The purge condition matches every row of the partition except id 100.
	f.runSQL("ALTER TABLE ledger DROP PARTITION old")
	webhook.WaitForRequest(t, "source.stalled", "ALTER TABLE moved or removed rows", "tallygate sources snapshot ledger")
	require.Contains(t, f.runCommand("status").Stdout, f.name+".ledger: ALTER TABLE")
	require.Len(t, webhook.ListRequests(`"case.`), 1)
	f.requireCommand("sources", "snapshot", "ledger")
	webhook.WaitForRequest(t, "source.recovered")
	f.runSQL("INSERT INTO pay VALUES (0, 0, 1)")
	expected := []string{"0 open 1.00", "100 open 1.00"}
	for orderNumber := 201; orderNumber <= 500; orderNumber++ {
		expected = append(expected, fmt.Sprint(orderNumber, " open 1.00"))
	}
	f.requireCases("booked", expected...)
}

func TestDebeziumAndBuiltInCaptureOpenSameCases(t *testing.T) {
	t.Parallel()
	f := newFixture(t, sharedServers[servers.MySQL84]())
	const columns = `no INT, amount DECIMAL(30,2), day DATE, at DATETIME(6), stamp TIMESTAMP, span TIME, flag BIT(1),
		bits BIT(12), kind ENUM('a', 'b'), raw VARBINARY(4)`
	const values = "'2024-01-02', '2024-01-02 03:04:05.123456', '2024-01-02 03:04:05', '-100:00:01', 1, 2049, 'b', x'ff00'"
	f.runSQL("CREATE TABLE pay (id INT PRIMARY KEY, %s); CREATE TABLE ledger LIKE pay", columns)
	f.runSQL(`INSERT INTO pay VALUES (1, 1, 100.50, %s), (2, 2, -0.01, %[1]s);
		INSERT INTO ledger VALUES (1, 1, 100.50, %[1]s)`, values)

	topology := "databases: {shop: {url: '$URL'}}\nsources:\n"
	rules := "rules:\n"
	var connectors []map[string]string
	for name, options := range map[string]string{
		"builtin": "table: $S.%s",
		"full":    "format: debezium, topic: $S-full.$S.%s",
		"bare": "format: debezium, topic: $S-bare.$S.%s, " +
			"columns: {amount: decimal(2), day: date, at: datetime(us), stamp: timestamp, span: time(us)}",
	} {
		const key = "[row.no, row.day, row.at, row.stamp, row.span, row.flag, row.kind, row.raw]"
		for _, table := range []string{"pay", "ledger"} {
			topology += fmt.Sprintf("  %s_%s: {%s}\n", name, table, fmt.Sprintf(options, table))
		}
		rules += fmt.Sprintf("  %s: {sides: {pay: {source: %[1]s_pay, key: %s}, "+
			"ledger: {source: %[1]s_ledger, key: %[2]s}}, grace: 5s}\n", name, key)
		if name != "builtin" {
			connector := servers.NewDebeziumConfig(kafka, f.db, f.name+"-"+name, f.name+".*", name == "full")
			connectors = append(connectors, servers.WithHeartbeats(connector))
		}
	}
	connect := servers.StartConnect(t, kafka, servers.FastStartJVMFlags, nil, connectors...)
	connect.WaitUntil(t, "Debezium to stream", func() bool {
		return strings.Count(connect.ReadLog(), "Connected to binlog") >= 2
	})
	f.writeTopology(topology + rules)
	f.startRoles(pipelineRoles...)
	requireCasesOfAllRules := func(expected ...string) {
		const keySuffix = `"2024-01-02","2024-01-02 03:04:05.123456","2024-01-02 03:04:05","-100:00:01","1","b","/wA="`
		for i, description := range expected {
			orderNumber, state, _ := strings.Cut(description, " ")
			expected[i] = fmt.Sprintf("[%q,%s] %s", orderNumber, keySuffix, state)
		}
		for _, rule := range []string{"builtin", "full", "bare"} {
			f.requireCases(rule, expected...)
		}
	}
	requireCasesOfAllRules("2 open -0.01")
	f.runSQL(`INSERT INTO ledger VALUES (2, 2, -0.01, %s), (3, 3, 1234567890123456789012345678.91, %[1]s),
			(4, 4, 4, %[1]s), (5, 5, 5, %[1]s);
		INSERT INTO pay VALUES (3, 3, 1234567890123456789012345678.90, %[1]s), (4, 4, 4, %[1]s), (5, 5, 5, %[1]s);
		UPDATE pay SET id = 40 WHERE id = 4; UPDATE pay SET no = 6 WHERE id = 5; DELETE FROM ledger WHERE id = 1`, values)
	requireCasesOfAllRules("1 open 100.50", "2 resolved -0.01", "3 open -0.01", "5 open -5.00", "6 open 5.00")
}

func TestCanalAndMaxwellTopicsAreReconciled(t *testing.T) {
	t.Parallel()
	f := newFixture(t, nil)
	client := kafka.NewClient(t)
	const canal = `{"database":"d","table":"%s","pkNames":["id"],"isDdl":false,` +
		`"mysqlType":{"id":"int","no":"int","amount":"decimal(9,2)"},"type":"%s","data":%s}`
	const maxwell = `{"database":"d","table":"ledger","type":"%s","data":%s}`
	for topic, records := range map[string][]struct{ key, value string }{
		"canal": {
			{"", fmt.Sprintf(canal, "pay", "INSERT", `[{"id":"1","no":"1","amount":"0.10"},{"id":"2","no":"2","amount":"0.20"}]`)},
			{"", fmt.Sprintf(canal, "pay", "UPDATE", `[{"id":"2","no":"3","amount":"0.20"}],"old":[{"no":"2"}]`)},
			{"", fmt.Sprintf(canal, "other", "INSERT", `[{"id":"9","no":"9","amount":"9"}]`)},
		},
		"maxwell": {
			{`{"pk.id":1}`, fmt.Sprintf(maxwell, "insert", `{"id":1,"no":1,"amount":0.70}`)},
			{`{"pk.id":1}`, fmt.Sprintf(maxwell, "update", `{"id":1,"no":1,"amount":0.10},"old":{"amount":0.70}`)},
		},
	} {
		kafka.CreateTopic(t, f.name+topic, 1)
		for _, record := range records {
			produced := &kgo.Record{Topic: f.name + topic, Key: []byte(record.key), Value: []byte(record.value)}
			require.NoError(t, client.ProduceSync(t.Context(), produced).FirstErr())
		}
	}
	f.writeTopology(fmt.Sprintf(bookedRuleFormat, "topic: $Scanal, format: canal, table: d.pay, max_delay: 1s",
		"topic: $Smaxwell, format: maxwell, max_delay: 1s", "10s"))
	f.startRoles(pipelineRoles...)
	f.requireCases("booked", "3 open 0.20")
}
