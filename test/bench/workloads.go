package main

import "time"

// workload describes an input and its rule. The generator, Tallygate's topology and the peer's arguments derive from
// it.
type workload struct {
	name     string
	keyCount int
	// keyInterval is the event time between the starts of consecutive keys.
	keyInterval time.Duration
	// hasRandomKeys makes keys and row ids pseudorandom instead of ascending.
	hasRandomKeys bool
	// The rule checks that the amounts of all tables but the last sum to those of the last.
	tables []table
	// generateKey schedules one key's changes within the grace period. They must pass the check unless k.isFaulty.
	generateKey func(k *keyGenerator)
	// hasManyRowsPerKey makes the peer store each row as its own entry, and not one entry per key.
	hasManyRowsPerKey bool
	// lineItemCount is the number of line items, of about 270 bytes each, added to a row of 300 bytes.
	lineItemCount int
	// extraRuleCount is the number of additional identical rules. Each has its own tables and a share of the keys.
	extraRuleCount int
	// trailingFaultCount overrides defaultTrailingFaultCount, unless it is 0.
	trailingFaultCount int
}

// table is a side of the rule.
type table struct {
	name string
	// status is the value that the side's filter selects. If it is empty, the side has no filter.
	status string
	// isInYuan selects the decimal column yuan instead of the integer column fen (0.01 yuan).
	isInYuan bool
	// isSubtracted negates the table's amounts in the check.
	isSubtracted bool
}

var (
	payTable    = table{name: "pay", status: "PAID"}
	refundTable = table{name: "refund", status: "DONE", isSubtracted: true}
	feeTable    = table{name: "fee", status: "CHARGED", isSubtracted: true}
	ledgerTable = table{name: "ledger", isInYuan: true}
	itemTable   = table{name: "item", status: "SETTLED"}
	payoutTable = table{name: "payout", isInYuan: true}
)

var (
	orderedKeys = workload{name: "one-to-one, ordered keys", keyCount: 2_000_000, keyInterval: time.Millisecond,
		tables: []table{payTable, ledgerTable}, generateKey: generateOneToOne}
	randomKeys = workload{name: "one-to-one, random keys", keyCount: 2_000_000, keyInterval: time.Millisecond,
		hasRandomKeys: true,
		tables:        []table{payTable, ledgerTable}, generateKey: generateOneToOne}
)

// workloads are run by the stages path, on Tallygate and on Kafka Streams.
var workloads = []workload{
	orderedKeys,
	randomKeys,
	{name: "three sides with updates", keyCount: 350_000, keyInterval: 2 * time.Millisecond, hasRandomKeys: true,
		tables: []table{payTable, refundTable, ledgerTable}, generateKey: generateRefunds},
	{name: "many-to-one", keyCount: 30_000, keyInterval: 25 * time.Millisecond, hasRandomKeys: true,
		hasManyRowsPerKey: true,
		tables:            []table{itemTable, payoutTable}, generateKey: generatePayout},
	{name: "3 KB rows", keyCount: 250_000, keyInterval: time.Millisecond, hasRandomKeys: true, lineItemCount: 10,
		tables: []table{payTable, ledgerTable}, generateKey: generateOneToOne},
	{name: "late fees", keyCount: 250_000, keyInterval: time.Millisecond, hasRandomKeys: true, lineItemCount: 2,
		tables: []table{payTable, feeTable, refundTable, ledgerTable}, generateKey: generateLateFee},
	// This is a held-out workload: nothing was tuned for it.
	{name: "fresh: instalments", keyCount: 200_000, keyInterval: 3 * time.Millisecond, hasRandomKeys: true,
		lineItemCount: 1,
		tables:        []table{payTable, refundTable, ledgerTable}, generateKey: generateInstalments},
}

// generateOneToOne generates a payment and its ledger entry.
func generateOneToOne(k *keyGenerator) {
	fen := k.generateAmount()
	payment, entry := k.newRow(payTable), k.newRow(ledgerTable)
	if k.isFaulty {
		switch k.IntN(4) {
		case 0:
			payment.upsert(0, "PAID", fen)
			entry.upsert(2*time.Second, "POSTED", fen+1)
		case 1:
			payment.upsert(0, "PAID", fen)
		case 2:
			entry.upsert(2*time.Second, "POSTED", fen)
		case 3:
			payment.upsert(0, "PAID", fen)
			k.newRow(payTable).upsert(time.Second, "PAID", fen)
			entry.upsert(2*time.Second, "POSTED", fen)
		}
		return
	}
	switch n := k.IntN(1000); {
	case n < 1:
		payment.upsertWithWrongKey(0, "PAID", fen)
		payment.upsert(time.Second, "PAID", fen)
	case n < 99:
		payment.upsert(0, "CLOSED", fen)
		return
	case n < 199:
		payment.upsert(0, "PENDING", fen)
		payment.upsert(time.Second, "PAID", fen)
	default:
		payment.upsert(0, "PAID", fen)
	}
	entry.upsert(2*time.Second, "POSTED", fen)
}

// generateRefunds generates a payment with up to two refunds, each of which updates the amount of the ledger entry.
func generateRefunds(k *keyGenerator) {
	net := k.generateAmount() + 100
	payment, entry := k.newRow(payTable), k.newRow(ledgerTable)
	payment.upsert(0, "PENDING", net)
	payment.upsert(time.Second, "PAID", net)
	entry.upsert(2*time.Second, "POSTED", net)
	delay := 10 * time.Second
	for range []int{0, 0, 0, 0, 0, 0, 1, 1, 1, 2}[k.IntN(10)] {
		refund, fen := k.newRow(refundTable), 1+k.Int64N(net/3)
		refund.upsert(delay, "ASKED", fen)
		if k.IntN(10) == 0 {
			refund.upsert(delay+time.Second, "REFUSED", fen)
		} else {
			net -= fen
			refund.upsert(delay+time.Second, "DONE", fen)
			entry.upsert(delay+2*time.Second, "POSTED", net)
		}
		delay += 10 * time.Second
	}
	if k.isFaulty {
		switch k.IntN(3) {
		case 0:
			k.newRow(refundTable).upsert(delay, "DONE", 1+net/2)
		case 1:
			entry.upsert(delay, "POSTED", net+1)
		case 2:
			payment.upsert(delay, "REVERSED", net)
		}
	}
}

// generatePayout generates 1 to 97 items over 30 seconds, 2% of them repriced, and then one payout of their total.
func generatePayout(k *keyGenerator) {
	var total int64
	for range 1 + k.IntN(97) {
		item, delay, fen := k.newRow(itemTable), time.Duration(k.IntN(30_000))*time.Millisecond, k.generateAmount()
		if k.IntN(50) == 0 {
			item.upsert(delay, "SETTLED", k.generateAmount())
			delay += time.Second
		}
		item.upsert(delay, "SETTLED", fen)
		total += fen
	}
	if k.isFaulty {
		k.newRow(itemTable).upsert(30*time.Second, "SETTLED", k.generateAmount())
	}
	k.newRow(payoutTable).upsert(32*time.Second, "POSTED", total)
}

// generateLateFee generates a payment in one to three parts, a fee that is charged 30 to 45 seconds later, and then
// the ledger entry of the net amount.
func generateLateFee(k *keyGenerator) {
	var net int64
	for part := range 1 + k.IntN(3) {
		fen := 1000 + k.generateAmount()
		k.newRow(payTable).upsert(time.Duration(part*k.IntN(8000))*time.Millisecond, "PAID", fen)
		net += fen
	}
	fee, fen := k.newRow(feeTable), net/200
	fee.upsert(time.Second, "QUOTED", fen+3)
	fee.upsert(time.Duration(30+k.IntN(15))*time.Second, "CHARGED", fen)
	net -= fen
	if k.IntN(20) == 0 {
		k.newRow(refundTable).upsert(25*time.Second, "DONE", 500)
		net -= 500
	}
	if k.isFaulty {
		net += fen
	}
	k.newRow(ledgerTable).upsert(time.Duration(46+k.IntN(10))*time.Second, "POSTED", net)
}

// generateInstalments generates two to five payments, ten seconds apart, each with its own ledger entry. Some fail and
// are retried, some initially have a wrong key, and some are refunded.
func generateInstalments(k *keyGenerator) {
	var delay time.Duration
	for range 2 + k.IntN(4) {
		payment, fen := k.newRow(payTable), k.generateAmount()
		switch k.IntN(10) {
		case 0:
			payment.upsert(delay, "FAILED", fen)
			payment = k.newRow(payTable)
		case 1:
			payment.upsertWithWrongKey(delay, "PAID", fen)
		}
		payment.upsert(delay+3*time.Second, "PAID", fen)
		k.newRow(ledgerTable).upsert(delay+time.Duration(4000+k.IntN(4000))*time.Millisecond, "POSTED", fen)
		if k.IntN(25) == 0 {
			k.newRow(refundTable).upsert(delay+8*time.Second, "DONE", fen)
			k.newRow(ledgerTable).upsert(delay+9*time.Second, "POSTED", -fen)
		}
		delay += 10 * time.Second
	}
	if k.isFaulty {
		k.newRow(payTable).upsert(delay, "PAID", k.generateAmount())
	}
}
