package main

import (
	"bufio"
	"os"
	"path/filepath"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

const (
	csvHeader = "id,order_no,status,fen,currency,merchant_id,trade_no,paid_at\n"
	csvSource = "{file: csv, columns: {fen: int, paid_at: timestamp}}"
)

var bankTable = table{name: "bank"}

// statementWorkload has two rows for each key, and no updates.
var statementWorkload = workload{
	keyInterval: time.Millisecond, hasRandomKeys: true, trailingFaultCount: 1, tables: []table{payTable, bankTable},
	generateKey: func(k *keyGenerator) {
		fen := k.generateAmount()
		k.newRow(payTable).upsert(0, "PAID", fen)
		if k.isFaulty {
			fen++
		}
		k.newRow(bankTable).upsert(2*time.Second, "PAID", fen)
	},
}

// writeStatements writes CSV rows of about 110 bytes: a file for each table if fileCount is 2, or one file if it is 1.
func writeStatements(t servers.T, seed uint64, rowCount, fileCount int) (paths []string, summary inputSummary) {
	w := statementWorkload
	w.keyCount = rowCount / 2
	var writers []*bufio.Writer
	for _, source := range w.listSources()[:fileCount] {
		f, err := os.Create(filepath.Join(t.TempDir(), source+".csv"))
		require.NoError(t, err)
		defer f.Close()
		paths, writers = append(paths, f.Name()), append(writers, bufio.NewWriterSize(f, 1<<20))
		_, _ = writers[len(writers)-1].WriteString(csvHeader) // Flush returns any write error.
	}
	var line textBuffer
	summary = w.generateChanges(t, seed, func(c *change) {
		if c.status == "PAID" {
			line = textBuffer(appendKey(line[:0].appendUint(c.id).appendString(","), c.keyNumber)).
				appendString(",PAID,").appendInt(c.fen).appendString(",CNY,").
				appendUint(c.randomBits % 90_000).appendString(",").appendHex(c.randomBits).appendString(",")
			line = append(c.time.AppendFormat(line, time.RFC3339), '\n')
			_, _ = writers[c.tableIndex%fileCount].Write(line)
		}
	})
	for _, w := range writers {
		require.NoError(t, w.Flush())
	}
	summary.recordCount = 2 * w.keyCount
	return paths, summary
}
