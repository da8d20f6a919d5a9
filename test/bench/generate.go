package main

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

const (
	partitionCount = 12
	grace          = time.Minute

	// One key in keysPerFault is faulty. The last keys are also faulty, in every partition, so that no side can find
	// all faults before it has processed all input.
	keysPerFault              = 1000
	defaultTrailingFaultCount = 300

	maxRowsPerKey = 128
	// consecutiveKeysPerRule is the number of consecutive keys that belong to one rule.
	consecutiveKeysPerRule = 5
)

// change is one version of a row.
type change struct {
	ruleIndex, tableIndex int
	id, keyNumber         uint64
	// hasWrongKey appends a suffix to the row's order_no.
	hasWrongKey bool
	status      string
	fen         int64
	// randomBits is the source of the row's other columns.
	randomBits uint64
	time       time.Time
}

// fault is a faulty key. differenceFen is the amount that its last table lacks.
type fault struct {
	keyNumber     uint64
	differenceFen int64
}

func (f fault) formatKey() string { return string(appendKey(nil, f.keyNumber)) }

// inputSummary describes a generated input.
type inputSummary struct {
	recordCount int
	// liveRowCount counts the rows whose final version passes their side's filter.
	liveRowCount int
	faults       []fault
}

// keyGenerator is the argument of workload.generateKey.
type keyGenerator struct {
	*rand.Rand
	isFaulty bool

	tables    []table
	ruleIndex int
	keyNumber uint64
	// contributions has each row's contribution to the key's difference.
	contributions []int64
	schedule      func(delay time.Duration, c change)
}

// rowGenerator generates the changes of one row. They must be scheduled in order of time.
type rowGenerator struct {
	*keyGenerator
	tableIndex, index int
	randomBits        uint64
}

func (k *keyGenerator) generateAmount() int64 { return 1 + k.Int64N(500_000) }

func (k *keyGenerator) newRow(rowTable table) rowGenerator {
	k.contributions = append(k.contributions, 0)
	return rowGenerator{k, slices.Index(k.tables, rowTable), len(k.contributions) - 1, k.Uint64()}
}

// upsert inserts or replaces the row, delay after the key's start.
func (r rowGenerator) upsert(delay time.Duration, status string, fen int64) {
	r.scheduleChange(delay, status, fen, false)
}

// upsertWithWrongKey writes the row with a wrong key, which a later upsert must correct.
func (r rowGenerator) upsertWithWrongKey(delay time.Duration, status string, fen int64) {
	r.scheduleChange(delay, status, fen, true)
}

func (r rowGenerator) scheduleChange(delay time.Duration, status string, fen int64, hasWrongKey bool) {
	r.contributions[r.index] = 0
	if status == cmp.Or(r.tables[r.tableIndex].status, status) && !hasWrongKey {
		r.contributions[r.index] = fen * getSign(r.tables, r.tableIndex)
	}
	r.schedule(delay, change{ruleIndex: r.ruleIndex, tableIndex: r.tableIndex,
		id: r.keyNumber*maxRowsPerKey + uint64(r.index), keyNumber: r.keyNumber,
		hasWrongKey: hasWrongKey, status: status, fen: fen, randomBits: r.randomBits})
}

func getSign(tables []table, i int) int64 {
	if tables[i].isSubtracted || i == len(tables)-1 {
		return -1
	}
	return 1
}

// getKeyNumber returns the number of the key at index.
func (w workload) getKeyNumber(index int) uint64 {
	if w.hasRandomKeys {
		return uint64(index+1) * 0x5851f42d4c957f2d % (1 << 45) // The factor is odd, so no two collide.
	}
	return uint64(index + 1)
}

// generateChanges emits the changes in order of event time, over a period that ended an hour ago.
func (w workload) generateChanges(t servers.T, seed uint64, emit func(*change)) (summary inputSummary) {
	ticksPerKey, graceTicks := int(w.keyInterval.Milliseconds()), int(grace.Milliseconds())
	now := time.Now().Add(-time.Hour - time.Duration(w.keyCount)*w.keyInterval)
	timingWheel, tick := make([][]change, graceTicks), 0
	source := rand.NewPCG(seed, 0)
	k := &keyGenerator{Rand: rand.New(source), tables: w.tables, schedule: func(delay time.Duration, c change) {
		bucket := &timingWheel[(tick+int(delay.Milliseconds()))%graceTicks]
		*bucket = append(*bucket, c)
	}}
	beginKey := func(i int) {
		source.Seed(seed, uint64(i)*0x9e3779b97f4a7c15)
		k.ruleIndex = i / consecutiveKeysPerRule % (1 + w.extraRuleCount)
		k.keyNumber, k.contributions = w.getKeyNumber(i), k.contributions[:0]
		isTrailing := i >= w.keyCount-cmp.Or(w.trailingFaultCount, defaultTrailingFaultCount)
		k.isFaulty = k.IntN(keysPerFault) == 0 || isTrailing
		w.generateKey(k)
		var differenceFen int64
		for _, contribution := range k.contributions {
			differenceFen += contribution
			if contribution != 0 {
				summary.liveRowCount++
			}
		}
		if k.isFaulty != (differenceFen != 0) || len(k.contributions) >= maxRowsPerKey {
			require.FailNow(t, fmt.Sprintf("invalid generated key %d: %d rows, differenceFen=%d, isFaulty=%t",
				i, len(k.contributions), differenceFen, k.isFaulty))
		}
		if k.isFaulty {
			summary.faults = append(summary.faults, fault{k.keyNumber, differenceFen})
		}
	}
	emitChange := func(c *change) {
		c.time = now
		summary.recordCount++
		emit(c)
	}
	for ; tick < w.keyCount*ticksPerKey+graceTicks; tick++ {
		now = now.Add(time.Millisecond)
		if tick%ticksPerKey == 0 && tick/ticksPerKey < w.keyCount {
			beginKey(tick / ticksPerKey)
		}
		bucket := timingWheel[tick%graceTicks]
		for i := range bucket {
			emitChange(&bucket[i])
		}
		timingWheel[tick%graceTicks] = bucket[:0]
	}

	// A peer's stream time advances only with records, so each partition ends with records that are later than the
	// last grace period and do not affect any check.
	now = now.Add(grace)
	for keyNumber := uint64(1) << 45; keyNumber < 1<<45+20*partitionCount; keyNumber++ {
		for table := range w.tables {
			emitChange(&change{tableIndex: table, id: keyNumber * maxRowsPerKey, keyNumber: keyNumber,
				status: "CLOSED"})
		}
	}
	return summary
}

// newRepairChange returns a row of the last table that makes a faulty key of the first rule pass.
func (w workload) newRepairChange(f fault) *change {
	last := len(w.tables) - 1
	return &change{
		tableIndex: last, id: (f.keyNumber+1)*maxRowsPerKey - 1, keyNumber: f.keyNumber,
		status: cmp.Or(w.tables[last].status, "POSTED"), fen: f.differenceFen, time: time.Now(),
	}
}
