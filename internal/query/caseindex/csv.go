package caseindex

import (
	"encoding/csv"
	"io"
	"iter"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"tallygate/internal/event"
)

var csvHeader = []string{
	"id", "rule", "key", "state", "team", "assignee", "failed", "difference", "opened", "closed", "reason",
	"opening_difference", "accepted_by", "accepted_at", "accepted_difference", "shadow",
}

// WriteCSV writes cases to output as CSV. It starts with a byte order mark, which Excel needs to detect UTF-8.
func WriteCSV(output io.Writer, cases iter.Seq[*CaseView]) error {
	if _, err := io.WriteString(output, "\ufeff"); err != nil {
		return err
	}
	writer := csv.NewWriter(output)
	if err := writer.Write(csvHeader); err != nil {
		return err
	}
	for c := range cases {
		if err := writer.Write(formatCSVRow(c)); err != nil {
			return err
		}
	}
	writer.Flush()
	return writer.Error()
}

// formatCSVRow includes the last accept action, even if a later revision has reopened the case.
func formatCSVRow(c *CaseView) []string {
	var closedAt, reason, acceptedBy, acceptedAt, acceptedDifference string
	if event.IsClosed(c.State) {
		closedAt = formatTime(c.ClosedAt)
	}
	for _, action := range c.Actions {
		if action.Kind != event.ActionAccept {
			continue
		}
		reason, acceptedBy, acceptedAt, acceptedDifference = action.Text, action.Actor, formatTime(action.Time), ""
		if action.Difference != nil {
			acceptedDifference = action.Difference.String()
		}
	}
	return []string{
		escapeCell(c.ID), escapeCell(c.Rule), escapeCell(c.Key), c.State, escapeCell(c.Team), escapeCell(c.Assignee),
		escapeCell(strings.Join(c.GetCurrentFailedChecks(), " ")), c.GetCurrentDifference().String(),
		formatTime(c.OpenedAt), closedAt, escapeCell(reason), c.Difference.String(),
		escapeCell(acceptedBy), acceptedAt, acceptedDifference, strconv.FormatBool(c.Shadow),
	}
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }

var (
	// formulaPattern also matches after a semicolon, which is the field delimiter in some spreadsheet locales.
	formulaPattern = regexp.MustCompile(`(^|;)([\s\p{Z}"]*[=+\-@＝＋－＠])`)
	// lossyNumberPattern matches text that a spreadsheet would round, strip of leading zeros, or parse as an exponent.
	lossyNumberPattern = regexp.MustCompile(`^(0\d+|\d{12,}|\d+[eE]\d+)$`)
)

// escapeCell truncates text to the size of a spreadsheet cell, and inserts an apostrophe before a formula or a lossy
// number so that it is read as text.
func escapeCell(text string) string {
	const maxCellRunes = 16000
	runes := []rune(strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text))
	text = string(runes[:min(len(runes), maxCellRunes)])
	if lossyNumberPattern.MatchString(text) {
		return "'" + text
	}
	return formulaPattern.ReplaceAllString(text, "$1'$2")
}
