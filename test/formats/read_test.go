//go:build real

package formats_test

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func TestStoredSamples(t *testing.T) { forEachSample(t, "testdata/*.zip", readSample) }

// readSample checks a sample's query results, and resumes processing with each method of state recovery.
func readSample(t *testing.T, sample fs.FS) {
	t.Run("query results", func(t *testing.T) {
		in := openSample(t, sample, func(clusterData) {})
		var storedOutputs map[string]string
		require.NoError(t, json.Unmarshal(in.readFile("answers.json"), &storedOutputs))
		for command, storedOutput := range storedOutputs {
			expectedLines := servers.DecodeJSONLines[any](t, storedOutput)
			actualLines := servers.DecodeJSONLines[any](t, in.runCommand(command))
			require.Len(t, actualLines, len(expectedLines), command)
			for _, expected := range expectedLines {
				isPresent := slices.ContainsFunc(actualLines, func(actual any) bool { return matchesJSON(actual, expected) })
				require.True(t, isPresent, "%s no longer prints %v", command, expected)
			}
		}
	})
	t.Run("from the state directory", func(t *testing.T) {
		t.Parallel()
		openSample(t, sample, clusterData.dropCheckpoints).resumeProcessing()
	})
	t.Run("from checkpoints", func(t *testing.T) {
		t.Parallel()
		in := openSample(t, sample, func(clusterData) {})
		require.NoError(t, os.RemoveAll(filepath.Join(in.directory, "state")))
		require.Equal(t, 4, strings.Count(in.resumeProcessing(), "restoring a checkpoint"))
	})
	t.Run("from the first record", func(t *testing.T) {
		t.Parallel()
		in := openSample(t, sample, func(c clusterData) {
			c.dropCheckpoints()
			for _, stage := range []string{"filter", "map", "route"} {
				c.resetOffsets("tallygate." + stage)
			}
		})
		require.NoError(t, os.RemoveAll(filepath.Join(in.directory, "state")))
		in.resumeProcessing()
	})
}

// matchesJSON reports whether the JSON value actual equals expected, ignoring object members that only actual has.
func matchesJSON(actual, expected any) bool {
	switch expected := expected.(type) {
	case map[string]any:
		object, _ := actual.(map[string]any)
		for key := range expected {
			if !matchesJSON(object[key], expected[key]) {
				return false
			}
		}
		return object != nil
	case []any:
		list, _ := actual.([]any)
		return slices.EqualFunc(list, expected, matchesJSON)
	}
	return actual == expected
}

// openSample restores sample to a new cluster and directory. prepare can modify the cluster's data before it is loaded.
func openSample(t *testing.T, sample fs.FS, prepare func(clusterData)) *installation {
	in := newInstallation(t, startCluster(t).ListenAddrs()[0], "reading")
	require.NoError(t, os.CopyFS(in.directory, sample))
	var data clusterData
	require.NoError(t, json.Unmarshal(in.readFile("kafka.json"), &data))
	prepare(data)
	in.loadCluster(data)
	return in
}

// resumeProcessing completes the sample's pending work, and produces changes whose verdicts depend on its stored rows. It
// returns the process's log.
func (in *installation) resumeProcessing() string {
	listDeadLetterIDs := func() (ids []string) {
		for _, deadLetter := range servers.DecodeJSONLines[struct{ ID string }](in, in.runCommand("dead-letters list")) {
			ids = append(ids, deadLetter.ID)
		}
		return ids
	}
	initialIDs := listDeadLetterIDs()
	process := in.startRoles("ingest filter map match alert console")
	in.produceRecords("ledger", `{"id":2,"no":"B","amount":20}`)
	in.produceRecords("pay", `{"id":1,"no":"A","amount":10.5}`, `{"id":4,"no":"C","amount":1}`)
	in.importFile("second.csv", "F,60", "2020-01-03")
	in.importFile("third.csv", "", "now")
	in.editTopology("[100ms, 24h]", "[100ms, 100ms]")
	in.runCommand("apply --wait")
	in.runCommand("dead-letters redrive --stage alert")
	in.waitForCases(process,
		"booked A open 0.5", "booked B resolved 0.01", "booked C resolved 30", "booked C open 1", "booked D resolved 40",
		"stocked S open -1", "modest A-1005 open 1.00", "settled F open 60", "refunded R open 70")
	in.failingWebhook.WaitForRequest(in, "usage")
	for _, key := range []string{"A", "B", "F", "R"} {
		in.oncallWebhook.WaitForRequest(in, `"key":"`+key+`"`)
	}
	require.Contains(in, in.runCommand("trace B"), "19.99")
	require.Subset(in, initialIDs, listDeadLetterIDs(), "a new dead letter means that a stored record could not be read")
	require.Zero(in, process.Stop(in))
	for _, notification := range in.oncallWebhook.ListRequests() {
		require.NotRegexp(in, `"key":"(S|A-1005)"`, notification.Body, "a notification was sent twice")
	}
	require.NotRegexp(in, "level=ERROR|corrupt", process.ReadLog())
	return process.ReadLog()
}
