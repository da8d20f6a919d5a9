package simulation

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/query/caseindex"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/match"
)

// Over years of changes, with Kafka retention, rule edits, repartitions, redrives, truncations, incomplete before
// images, crashes, and retain on and off, each verdict must be the model's or unverifiable.
func TestSimulationOverYearsMatchesCurrentRows(t *testing.T) {
	t.Parallel()
	verdictCounts := map[match.Verdict]int{}
	regressionSeeds := []uint64{372, 507, 573, 657, 2032, 2755, 5599, 9458}
	runSeeds(t, 5, regressionSeeds, func(t *testing.T, seed uint64) {
		l := newLifetime(t, seed)
		for range 5 {
			l.runPeriod()
			l.requireModelVerdicts(verdictCounts)
			l.requireOnlyInvalidRowsHaveDeadLetters()
		}
	})
	t.Logf("verdicts: %v", verdictCounts)
	require.NotZero(t, verdictCounts[match.VerdictCase])
}

type sourceKind int

const (
	tableSource sourceKind = iota
	// capturerSource sends no before image with an update, and placeholder columns with a delete.
	capturerSource
	plainTopicSource
)

var sourceTemplates = [...]string{
	tableSource:      "%[1]s: {table: s.%[1]s}, ",
	capturerSource:   "%[1]s: {topic: %[1]s, format: debezium}, ",
	plainTopicSource: "%[1]s: {topic: %[1]s, id: row.id}, ",
}

// lifetime simulates one deployment. Its changes occur in short periods that are months apart.
type lifetime struct {
	*faultyCluster
	tables      sourceTables
	sourceKinds [2]sourceKind
	hasLookup   bool
	// A rollback restores previousSettings.
	settings, previousSettings ruleSettings

	insertedRowCount int
	lastVersion      uint64
	// watermarks has the snapshot state of each source.
	watermarks [2]change.Watermark
	// sendTimes has the time of each record of the changes topic, by partition and offset.
	sendTimes map[kafka.Partition][]time.Time

	// hasUsedRetain means that rows can have expired. hasLostRows means that a backfill needed deleted records.
	hasUsedRetain, hasLostRows bool
	// hasStaleDeadLetters means that an edit has replaced a side that can have dead letters.
	hasStaleDeadLetters bool
}

func newLifetime(t *testing.T, seed uint64) *lifetime {
	random := rand.New(rand.NewPCG(seed, 1))
	l := &lifetime{
		faultyCluster: &faultyCluster{random: random, crashInterval: 600, maxBatchBits: 9},
		tables:        sourceTables{{}, {}},
		hasLookup:     random.IntN(6) == 0,
		sendTimes:     map[kafka.Partition][]time.Time{},
		settings: ruleSettings{
			checkIndex: random.IntN(2) * random.IntN(len(allChecks)), graceSeconds: random.IntN(8),
			isOneSided: random.IntN(3) == 0, isFiltered: [2]bool{true, true},
		},
	}
	for side := range l.sourceKinds {
		l.sourceKinds[side] = sourceKind(max(random.IntN(4)-1, 0))
		l.watermarks[side] = change.Watermark{Source: getSourceName(side), ShardCount: 1}
	}
	if random.IntN(3) == 0 {
		l.settings.retainDays, l.hasUsedRetain = 30, true
	}
	l.previousSettings = l.settings
	l.startWorkers(t, l.formatTopology(), l.tables)
	return l
}

func (l *lifetime) formatTopology() string {
	var sources, sides string
	for side, kind := range l.sourceKinds {
		name, key, filter := getSourceName(side), "row.k", "true"
		if l.hasLookup && side == 0 {
			key = "lookup.key(row.k).k"
		}
		if l.settings.isFiltered[side] {
			filter = "row.paid"
		}
		sources += fmt.Sprintf(sourceTemplates[kind], name)
		sides += fmt.Sprintf("%s: {filter: %q, key: %q, map: {n: row.n + %d}}, ",
			name, filter, key, l.settings.amountOffsets[side])
	}
	options := fmt.Sprintf("grace: %ds, team: team-%d", l.settings.graceSeconds, l.settings.teamIndex)
	if l.settings.retainDays > 0 {
		options += fmt.Sprintf(", retain: %dd", l.settings.retainDays)
	}
	if l.settings.isOneSided {
		options += ", trigger: [a]"
	}
	return fmt.Sprintf(`
databases: {server: {url: "mysql://host"}}
lookups: {key: {sql: "SELECT ?"}}
sources: {%s}
stages: {filter: {partitions: 2}, map: {partitions: 2}, match: {partitions: 2}}
rules: {rule: {%s, sides: {%s}, check: %q}}`, sources, options, sides, allChecks[l.settings.checkIndex].expression)
}

// runPeriod skips up to 400 days, performs random operations, and runs until all their effects are complete.
func (l *lifetime) runPeriod() {
	l.now = l.now.Add(time.Duration(l.random.IntN(400*24)) * time.Hour)
	if l.random.IntN(2) == 0 {
		l.deleteOldRecords()
	}
	for range 10 + l.random.IntN(30) {
		l.runRandomOperation()
	}
	// Each round is longer than the grace, and than the retry interval of a re-read.
	for remainingRounds, roundCount := 3, 0; remainingRounds > 0; remainingRounds-- {
		l.advanceWatermarks(11 * time.Minute)
		l.runUntilIdle()
		if l.reconcilePlan() {
			remainingRounds = 4
		}
		roundCount++
		require.Less(l.tb, roundCount, 500, "pending work: %v", l.plan.ListPendingWork())
	}
}

func (l *lifetime) runRandomOperation() {
	switch percentile := l.random.IntN(100); {
	case percentile < 15:
		l.insertBalancedPair()
	case percentile < 45:
		l.changeRow()
	case percentile < 47:
		l.truncateTable()
	case percentile < 50:
		l.redriveDeadLetters()
	case percentile < 53:
		l.editRule()
	case percentile < 54 && !l.reconcilePlan():
		l.beginRandomRepartition(3)
	case percentile < 70:
		l.advanceWatermarks(time.Duration(1+l.random.IntN(4000)) * time.Millisecond)
	case percentile < 75:
		l.reconcilePlan()
	default:
		for range 5 {
			l.runRandomStep(l.workers)
		}
	}
}

// recordSendTimes dates the records that were written to the changes topic since the last call.
func (l *lifetime) recordSendTimes() {
	for i := range l.plan.Topics.Changes.PartitionCount {
		partition := l.plan.Topics.Changes.Partition(i)
		for int64(len(l.sendTimes[partition])) < l.broker.GetLog(partition).EndOffset() {
			l.sendTimes[partition] = append(l.sendTimes[partition], l.now)
		}
	}
}

func (l *lifetime) sendChange(side int, envelope change.Envelope) {
	l.lastVersion++
	envelope.Version, envelope.TimeMicros = change.Version{l.lastVersion}, l.now.UnixMicro()
	envelope.TargetSource, envelope.File, envelope.Offset = getSourceName(side), "log", l.lastVersion
	l.broker.SendChange(l.plan.Topics.Changes, &envelope)
	l.recordSendTimes()
}

// writeRow changes a table and sends the change as the side's kind of source does. A nil after deletes the row.
func (l *lifetime) writeRow(side int, id string, after *sourceRow) {
	operation, before, kind := change.Update, l.tables[side][id], l.sourceKinds[side]
	l.tables[side][id] = after
	switch {
	case after == nil:
		delete(l.tables[side], id)
		operation = change.Delete
		if kind != tableSource {
			before = new(sourceRow)
		}
	case before == nil || kind == plainTopicSource:
		operation, before = change.Create, nil
	case kind == capturerSource:
		before = nil
	}
	l.sendChange(side, change.Envelope{
		Op: operation, ID: []byte(id), Before: before.encodeJSON(), After: after.encodeJSON(),
	})
}

func (l *lifetime) insertRow(side int, row sourceRow) {
	l.insertedRowCount++
	l.writeRow(side, fmt.Sprintf("s.%s/%d", getSourceName(side), l.insertedRowCount), &row)
}

func (l *lifetime) insertBalancedPair() {
	row := sourceRow{l.random.IntN(lifetimeKeyCount), 1 + l.random.IntN(3), true}
	l.insertRow(0, row)
	l.now = l.now.Add(time.Duration(l.random.IntN(1+1000*l.settings.graceSeconds)) * time.Millisecond)
	l.insertRow(1, row)
}

func (l *lifetime) changeRow() {
	side := l.random.IntN(2)
	ids := slices.Sorted(maps.Keys(l.tables[side]))
	if len(ids) == 0 || l.random.IntN(8) == 0 {
		rowCount := 1
		if l.random.IntN(20) == 0 { // This many rows make a key spill.
			rowCount = 40
		}
		row := sourceRow{l.random.IntN(lifetimeKeyCount), l.random.IntN(4), l.random.IntN(4) > 0}
		for range rowCount {
			l.insertRow(side, row)
		}
		return
	}
	id := ids[l.random.IntN(len(ids))]
	after := new(*l.tables[side][id])
	switch l.random.IntN(6) {
	case 0:
		after = nil
	case 1:
		after.key = l.random.IntN(lifetimeKeyCount+1) - 1
	case 2:
		after.isPaid = !after.isPaid
	case 3: // The update changes a column that the rule does not read.
	default:
		after.amount = l.random.IntN(5) - 1
	}
	l.writeRow(side, id, after)
}

// truncateTable makes a capturer report a TRUNCATE, or makes a table lose rows without logging it and take a snapshot.
func (l *lifetime) truncateTable() {
	side := l.random.IntN(2)
	switch l.sourceKinds[side] {
	case capturerSource:
		clear(l.tables[side])
		l.sendChange(side, change.Envelope{Op: change.Truncate, ID: []byte("s." + getSourceName(side))})
	case tableSource:
		maps.DeleteFunc(l.tables[side], func(_ string, row *sourceRow) bool { return (row.key+row.amount)%2 == 0 })
		l.sendSnapshot(side, false)
	case plainTopicSource:
	}
}

func (l *lifetime) sendSnapshot(side int, isBackfill bool) {
	l.sendChange(side, change.Envelope{Op: change.Truncate, ID: []byte("."), IsBackfill: isBackfill})
	for _, id := range slices.Sorted(maps.Keys(l.tables[side])) {
		row := l.tables[side][id].encodeJSON()
		l.sendChange(side, change.Envelope{Op: change.Read, ID: []byte(id), After: row, IsBackfill: isBackfill})
	}
	l.now = l.now.Add(time.Second)
	l.watermarks[side].CompleteFromMicros = l.now.UnixMicro()
}

// advanceWatermarks first takes the snapshots that the plan requests, as ingest does.
func (l *lifetime) advanceWatermarks(duration time.Duration) {
	for side := range l.watermarks {
		generation := l.plan.SnapshotGenerations[getSourceName(side)]
		if generation > l.watermarks[side].SnapshotGeneration {
			l.sendSnapshot(side, true)
			l.watermarks[side].SnapshotGeneration = generation
		}
	}
	l.now = l.now.Add(duration)
	l.watermarks[0].TimeMicros, l.watermarks[1].TimeMicros = l.now.UnixMicro(), l.now.UnixMicro()
	l.broker.SendWatermarks(l.plan.Topics.Changes, l.watermarks[:]...)
	l.recordSendTimes()
}

// deleteOldRecords deletes the changes before a random record's time, which can be between the two rows of a pair.
func (l *lifetime) deleteOldRecords() {
	times := l.sendTimes[l.plan.Topics.Changes.Partition(0)]
	if len(times) == 0 {
		return
	}
	for _, task := range l.workers[filterWorker].Tasks {
		maps.Copy(l.getCommits(l.workers[filterWorker]), task.GetCommits())
	}
	if cutoff := times[l.random.IntN(len(times))]; cutoff.After(l.earliestRetainedTime) {
		l.earliestRetainedTime = cutoff
	}
	for partition, times := range l.sendTimes {
		log := l.broker.GetLog(partition)
		for len(log.Records) > 0 && times[log.StartOffset].Before(l.earliestRetainedTime) {
			log.StartOffset, log.Records = log.StartOffset+1, log.Records[1:]
		}
	}
}

func (l *lifetime) editRule() {
	before, rebuild, editedSide := l.settings, plan.RebuildRequest{}, l.random.IntN(2)
	switch l.random.IntN(7) {
	case 0:
		l.settings.checkIndex = l.random.IntN(len(allChecks))
	case 1:
		l.settings.amountOffsets[editedSide] = 1 - l.settings.amountOffsets[editedSide]
	case 2: // Only a snapshot can recover filtered-out rows after retention, so only a table loses its filter.
		l.settings.isFiltered[editedSide] = l.sourceKinds[editedSide] != tableSource || !l.settings.isFiltered[editedSide]
	case 3:
		l.settings = l.previousSettings
	case 4:
		rebuild.Rules = []string{"rule"}
	case 5:
		l.settings.isOneSided, l.settings.retainDays = !l.settings.isOneSided, 0
	default:
		l.settings.graceSeconds = (l.settings.graceSeconds + 1) % 8
	}
	for side, kind := range l.sourceKinds {
		remapsRows := l.settings.checkIndex != before.checkIndex ||
			l.settings.amountOffsets[side] != before.amountOffsets[side] ||
			l.settings.isFiltered[side] != before.isFiltered[side] ||
			rebuild.Rules != nil && l.hasLookup && side == 0
		l.hasLostRows = l.hasLostRows || remapsRows && kind != tableSource && !l.earliestRetainedTime.IsZero()
		l.hasStaleDeadLetters = l.hasStaleDeadLetters || remapsRows
	}
	if l.settings == before && rebuild.Rules == nil || editedSide == 1 {
		l.settings.teamIndex = 1 - l.settings.teamIndex
	}
	l.previousSettings = before
	l.applyTopology(l.formatTopology(), rebuild)
}

// redriveDeadLetters redrives every dead letter that the map stage has written, including superseded ones.
func (l *lifetime) redriveDeadLetters() {
	if l.plan.Repartition != nil {
		return
	}
	outbox, stage, redrivenIDs := kafka.Outbox{}, l.workers[mapWorker].Stage, map[string]bool{}
	for _, record := range l.listRecords(l.plan.Topics.GetDeadLetterTopic(plan.MapStage)) {
		deadLetter, err := stages.DecodeDeadLetter(record.Value)
		require.NoError(l.tb, err)
		if input := deadLetter.Input; input != nil && !redrivenIDs[deadLetter.ID] {
			redrivenIDs[deadLetter.ID] = true
			outbox.Add(stage.GetRedrivePartition(input.Value), kafka.Record{Value: input.Value})
		}
	}
	l.broker.WriteRecords(outbox)
}

func (l *lifetime) requireModelVerdicts(verdictCounts map[match.Verdict]int) {
	openCases, unverifiableCauses := l.readOpenCases(), l.readUnverifiableCauses()
	canReread := l.sourceKinds == [2]sourceKind{tableSource, tableSource} && !l.hasLookup
	for key := range lifetimeKeyCount {
		name := fmt.Sprint(key)
		// A crash can repeat a change after the last watermark, so queued changes are ignored.
		expected, actual := l.tables.queryVerdict(l.settings, key), l.inspectKey(name).AppliedVerdict
		verdictCounts[actual]++
		openCase, cause := openCases[name], unverifiableCauses[name]
		message := fmt.Sprintf("key %d at %s with the topology%s", key, l.now, l.formatTopology())
		require.Equal(l.tb, actual == match.VerdictCase, openCase != nil, "cases topic: %s", message)
		require.Equal(l.tb, actual == match.VerdictUnverifiable, cause != "", "unverifiable topic: %s", message)
		switch {
		case actual == match.VerdictUnverifiable:
			hasNullAmount := l.tables.queryVerdict(ruleSettings{}, key) == match.VerdictError // That fails a re-read.
			require.True(l.tb, l.hasLostRows || l.hasUsedRetain && (!canReread || hasNullAmount), "%s: %s", cause, message)
		case actual == match.VerdictUnknown:
			require.Equal(l.tb, match.VerdictOK, expected, message)
		case actual == match.VerdictCase && expected == match.VerdictError: // An invalid row does not close a case.
		default:
			require.Equal(l.tb, expected, actual, message)
		}
		if openCase == nil {
			continue
		}
		require.Equal(l.tb, fmt.Sprint("team-", l.settings.teamIndex), openCase.Team, message)
		if expected == match.VerdictCase && l.settings.checkIndex == 0 {
			amounts, _ := l.tables.queryAmounts(l.settings, key)
			difference := fmt.Sprint(sumAmounts(amounts[0]) - sumAmounts(amounts[1]))
			require.Equal(l.tb, difference, openCase.GetCurrentDifference().String(), "difference: %s", message)
		}
	}
}

// readOpenCases returns the open cases by key, each with the team of its last record.
func (l *lifetime) readOpenCases() map[string]*caseindex.CaseView {
	var index caseindex.Index
	teamsByID := map[string]string{}
	for _, record := range l.listCaseRecords() {
		index.AddCase(record, caseindex.RecordLocation{})
		teamsByID[record.ID] = record.Team
	}
	openCases := map[string]*caseindex.CaseView{}
	for _, view := range index.ListCases(caseindex.Filter{}) {
		require.Nil(l.tb, openCases[view.Key], "key %s has two open cases", view.Key)
		view.Team, openCases[view.Key] = teamsByID[view.ID], view
	}
	return openCases
}

func (l *lifetime) readUnverifiableCauses() map[string]string {
	causesByKey := map[string]string{}
	for _, record := range l.listRecords(l.plan.Topics.Unverifiable) {
		var decoded event.UnverifiableKey
		require.NoError(l.tb, event.Unmarshal("an unverifiable key", record.Value, &decoded))
		causesByKey[decoded.Key] = decoded.Cause
	}
	return causesByKey
}

func (l *lifetime) requireOnlyInvalidRowsHaveDeadLetters() {
	if l.hasStaleDeadLetters {
		return
	}
	index := deadletter.NewIndex(func(deadLetter stages.DeadLetter) *stages.DeadLetter { return &deadLetter })
	for _, record := range l.listRecords(l.plan.Topics.GetDeadLetterTopic(plan.MapStage)) {
		require.NoError(l.tb, index.AddRecord(&record))
	}
	for _, deadLetter := range index.ListPending() {
		row := l.tables[deadLetter.Side[0]-'a'][deadLetter.Row]
		require.True(l.tb, row != nil && (row.key < 0 || row.amount < 0), "valid row %s has a dead letter", deadLetter.Row)
	}
}
