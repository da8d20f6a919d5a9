package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/codec"
	"tallygate/test/servers"
)

// changesPerTransaction is the number of changes in each commit.
const changesPerTransaction = 20

// tableInput is a workload stored in the MySQL schema shop, with a column for each field of its rows.
type tableInput struct {
	workload
	inputSummary
	kafka *servers.Kafka
	db    *servers.MySQL
	// fillTime is when the last change was committed. Until then each table has only a sentinel row with id 0.
	fillTime time.Time
}

// createTables creates the tables with an index on the key, so that each case waits for its re-read.
func (w workload) createTables(t servers.T, kafka *servers.Kafka) *tableInput {
	input := &tableInput{workload: w, kafka: kafka, db: startNonDurableMySQL(t)}
	statements := []string{"CREATE DATABASE shop", "USE shop"}
	for i, source := range w.listSources() {
		sentinel := &change{tableIndex: i % len(w.tables), status: "CLOSED", time: time.Unix(0, 0)}
		row, err := codec.ParseJSON(w.appendRow(nil, sentinel))
		require.NoError(t, err)
		columns := ""
		for column := range row.Members() {
			columnType := "BIGINT"
			if column.Kind() == codec.String {
				columnType = "VARCHAR(60)"
			} else if column.Kind() == codec.Decimal {
				columnType = "DECIMAL(14,2)"
			}
			columns += fmt.Sprintf("%s %s, ", column.Name(), columnType)
		}
		statements = append(statements,
			fmt.Sprintf("CREATE TABLE %s (%sPRIMARY KEY (id), KEY (order_no))", source, columns),
			fmt.Sprintf("INSERT INTO %s VALUES %s", source, appendTuple(nil, row)))
	}
	input.db.RunSQL(t, strings.Join(statements, ";"))
	return input
}

// appendTuple appends row as an SQL tuple. The generated JSON values are also valid MySQL literals.
func appendTuple(dst []byte, row codec.Value) []byte {
	dst = append(dst, '(')
	for column := range row.Members() {
		dst = append(column.AppendJSON(dst), ',')
	}
	return append(dst[:len(dst)-1], ')')
}

// writeChanges commits the changes. Later calls do nothing.
func (input *tableInput) writeChanges(t servers.T, seed uint64) {
	if !input.fillTime.IsZero() {
		return
	}
	conn, sources := input.db.Connect(t), input.listSources()
	execute := func(statement string) {
		_, err := conn.Execute(statement)
		require.NoError(t, err)
	}
	execute("SET autocommit = 0")
	tuples, changeCount := map[int][]byte{}, 0
	commit := func() {
		for _, i := range slices.Sorted(maps.Keys(tuples)) {
			amountColumn := "fen"
			if input.tables[i%len(input.tables)].isInYuan {
				amountColumn = "yuan"
			}
			execute(fmt.Sprintf("INSERT INTO shop.%s VALUES %s AS new ON DUPLICATE KEY UPDATE "+
				"order_no = new.order_no, status = new.status, %s = new.%[3]s, written_ms = new.written_ms",
				sources[i], tuples[i][1:], amountColumn))
		}
		execute("COMMIT")
		clear(tuples)
	}
	var decoder codec.JSONDecoder
	input.inputSummary = input.generateChanges(t, seed, func(c *change) {
		row, err := decoder.Parse(input.appendRow(nil, c))
		require.NoError(t, err)
		tuples[input.getSourceIndex(c)] = appendTuple(append(tuples[input.getSourceIndex(c)], ','), row)
		changeCount++
		if changeCount%changesPerTransaction == 0 {
			commit()
		}
	})
	commit()
	input.fillTime = time.Now()
}

// updateSentinelRow updates the row with id 0 in the first table.
func (input *tableInput) updateSentinelRow(t servers.T) {
	input.db.RunSQL(t, "UPDATE shop."+input.listSources()[0]+" SET written_ms = written_ms + 1 WHERE id = 0")
}
