package simulation

import (
	"fmt"
	"math/rand/v2"
	"slices"
)

// keyCount is the maximum number of keys in a workload.
const keyCount = 5

// rowChange is an insert, update or delete. A row stays on one shard.
type rowChange struct {
	sideIndex, shard, rowIndex int
	version, second            int
	before, after              *sourceRow
}

func (c *rowChange) getRowID() string { return fmt.Sprintf("%d/%03d", c.shard, c.rowIndex) }

// check is a CEL expression, with an equivalent Go function of the amounts of sides a and b.
type check struct {
	expression string
	evaluate   func(a, b []int) bool
}

func sumAmounts(amounts []int) (total int) {
	for _, amount := range amounts {
		total += amount
	}
	return total
}

func toSet(amounts []int) []int { return slices.Compact(slices.Sorted(slices.Values(amounts))) }

var allChecks = []check{
	{"sum(a.n) == sum(b.n)", func(a, b []int) bool { return sumAmounts(a) == sumAmounts(b) }},
	{"(sum(a.n) + sum(b.n)) % 3 != 0", func(a, b []int) bool { return (sumAmounts(a)+sumAmounts(b))%3 != 0 }},
	{"count(a) <= count(b)", func(a, b []int) bool { return len(a) <= len(b) }},
	{"set(a.n) == set(b.n)", func(a, b []int) bool { return slices.Equal(toSet(a), toSet(b)) }},
	{"max(a.n) >= min(b.n)", func(a, b []int) bool { return len(a) > 0 && len(b) > 0 && slices.Max(a) >= slices.Min(b) }},
	{"!a.exists_one(r, r.n == 2)", func(a, _ []int) bool {
		return len(slices.DeleteFunc(slices.Clone(a), func(amount int) bool { return amount != 2 })) != 1
	}},
	{"a.all(x, b.exists(y, x.n == y.n))", func(a, b []int) bool {
		return !slices.ContainsFunc(a, func(amount int) bool { return !slices.Contains(b, amount) })
	}},
}

// workload is a random rule over the sides a and b, with a few minutes of changes.
type workload struct {
	checks       []check
	graceSeconds int
	// isOneSided makes a the only trigger. hasLookup computes a's key with a lookup. hasTopicSource makes b a topic
	// with row IDs. canReread gives the tables a database server, so a key is re-read before its case opens.
	isOneSided, hasLookup, hasTopicSource, canReread bool
	shardCount                                       int
	// snapshotEndSecond is when a's first snapshot completes, or 0.
	snapshotEndSecond int
	// changes is sorted by second. endSecond is later than the end of the last grace.
	changes   []*rowChange
	endSecond int
}

func newWorkload(random *rand.Rand) *workload {
	w := &workload{
		graceSeconds: random.IntN(8), isOneSided: random.IntN(3) == 0, hasLookup: random.IntN(3) == 0,
		hasTopicSource: random.IntN(3) == 0, canReread: random.IntN(2) == 0,
		shardCount: 1 + random.IntN(2), snapshotEndSecond: random.IntN(2) * random.IntN(20),
	}
	for range 1 + random.IntN(2) {
		w.checks = append(w.checks, allChecks[random.IntN(len(allChecks))])
	}
	changeCount, usedKeyCount, rowCount := 10+random.IntN(60), 1+random.IntN(keyCount), 2+random.IntN(8)
	if random.IntN(8) == 0 { // This many rows make a key spill.
		changeCount, usedKeyCount, rowCount = 200, 1+random.IntN(2), 60
	}
	currentRows, second := map[[3]int]*sourceRow{}, 1
	for i := range changeCount {
		second += random.IntN(2) * random.IntN(6)
		c := &rowChange{
			sideIndex: random.IntN(2), shard: random.IntN(w.shardCount), rowIndex: random.IntN(rowCount),
			version: i + 1, second: second,
		}
		primaryKey := [3]int{c.sideIndex, c.shard, c.rowIndex}
		c.before = currentRows[primaryKey]
		if c.before == nil || random.IntN(4) > 0 {
			c.after = &sourceRow{key: random.IntN(usedKeyCount), amount: random.IntN(4), isPaid: random.IntN(5) > 0}
			if c.before != nil && random.IntN(3) > 0 {
				c.after.key = c.before.key
			}
		}
		currentRows[primaryKey], w.changes = c.after, append(w.changes, c)
	}
	w.endSecond = max(second, w.snapshotEndSecond) + w.graceSeconds + 2
	return w
}

// formatTopology returns the workload's topology, with random partition counts.
func (w *workload) formatTopology(random *rand.Rand) string {
	databaseName, trigger, keyOfA := "files", "[a, b]", "row.k"
	if w.canReread {
		databaseName = "server"
	}
	if w.isOneSided {
		trigger = "[a]"
	}
	if w.hasLookup {
		keyOfA = "lookup.key(row.k).k"
	}
	sourceB := "{database: " + databaseName + ", table: s.b}"
	if w.hasTopicSource {
		sourceB = "{topic: b, id: row.id}"
	}
	text := fmt.Sprintf(`
databases: {server: {url: "mysql://host"}, files: {binlog: x}}
lookups: {key: {database: server, sql: "SELECT ?"}}
sources:
  a: {database: %s, table: s.a}
  b: %s
stages: {filter: {partitions: %d}, map: {partitions: %d}, match: {partitions: %d}}
rules:
  rule:
    grace: %ds
    trigger: %s
    sides:
      a: {filter: row.paid, key: %q, map: {n: row.n}}
      b: {filter: row.paid, key: row.k, map: {n: row.n}}
    check:
`, databaseName, sourceB, 1+random.IntN(3), 1+random.IntN(3), 1+random.IntN(3), w.graceSeconds, trigger, keyOfA)
	for i, check := range w.checks {
		text += fmt.Sprintf("      c%d: %q\n", i, check.expression)
	}
	return text
}
