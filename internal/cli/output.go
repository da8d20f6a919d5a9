package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

func (a *app) isJSONOutput() bool { return a.outputFormat == "json" }

func (a *app) printJSON(value any) error {
	encoder := json.NewEncoder(a.stdout)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func (a *app) printTextOrJSON(text string, jsonValue any) error {
	if a.isJSONOutput() {
		return a.printJSON(jsonValue)
	}
	_, err := fmt.Fprint(a.stdout, text)
	return err
}

// printList writes items as JSON lines or as a table. header has the space-separated column headings.
func printList[T any](a *app, items []T, header string, getCells func(T) []any) error {
	table := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)
	for i, item := range items {
		if a.isJSONOutput() {
			if err := a.printJSON(item); err != nil {
				return err
			}
			continue
		}
		if i == 0 {
			fmt.Fprintln(table, strings.ReplaceAll(header, " ", "\t"))
		}
		var cells []string
		for _, cell := range getCells(item) {
			cells = append(cells, sanitizeValue(cell))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// printTruncationNote reports that a table has only the "first" or "last" printedCount items, as given by end.
func (a *app) printTruncationNote(end string, printedCount, totalCount int) {
	fmt.Fprintf(a.stderr, "Showing the %s %d of %d; --output json prints all.\n", end, printedCount, totalCount)
}

func (a *app) printNotes(notes ...string) {
	for _, note := range notes {
		fmt.Fprintln(a.stderr, "Note:", sanitizeValue(note))
	}
}

// printFields writes one line for each name and value in namesAndValues, unless the value is empty.
func (a *app) printFields(namesAndValues ...any) {
	for field := range slices.Chunk(namesAndValues, 2) {
		if text := sanitizeValue(field[1]); text != "" {
			fmt.Fprintf(a.stdout, "%-10s %s\n", field[0], text)
		}
	}
}

// printLine writes a line with sanitized values. Every verb in format must be %s.
func (a *app) printLine(format string, values ...any) {
	texts := make([]any, len(values))
	for i, value := range values {
		texts[i] = sanitizeValue(value)
	}
	fmt.Fprintln(a.stdout, strings.TrimRight(fmt.Sprintf(format, texts...), " "))
}

// sanitizeValue formats value and replaces control characters with spaces, to prevent terminal escape injection. It
// formats a time as RFC 3339 in UTC.
func sanitizeValue(value any) string {
	if timestamp, isTime := value.(time.Time); isTime {
		return timestamp.UTC().Format(time.RFC3339)
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, fmt.Sprint(value))
}

// newProgressBar returns a function that updates a progress bar on stderr. The bar is displayed only if stderr is a
// terminal and the first update has completed < total.
func (a *app) newProgressBar(description string, countsBytes bool) func(completed, total int64) {
	stderrFile, isEnabled := a.stderr.(*os.File)
	var bar *progressbar.ProgressBar
	return func(completed, total int64) {
		if bar == nil && isEnabled && completed < total && term.IsTerminal(int(stderrFile.Fd())) {
			bar = progressbar.NewOptions64(total,
				progressbar.OptionSetWriter(stderrFile), progressbar.OptionSetDescription(description),
				progressbar.OptionShowBytes(countsBytes), progressbar.OptionThrottle(200*time.Millisecond),
				progressbar.OptionClearOnFinish())
		}
		isEnabled = bar != nil
		if isEnabled {
			_ = bar.Set64(min(completed, total)) // A closed terminal must not fail the command.
		}
	}
}

// newProgressReader returns a reader of file that displays a progress bar if file has at least 1 MiB.
func (a *app) newProgressReader(file *os.File) io.Reader {
	info, err := file.Stat()
	if err != nil || info.Size() < 1<<20 {
		return file
	}
	return io.TeeReader(file, &byteCounter{totalBytes: info.Size(), updateProgress: a.newProgressBar(info.Name(), true)})
}

type byteCounter struct {
	writtenBytes, totalBytes int64
	updateProgress           func(completed, total int64)
}

func (c *byteCounter) Write(data []byte) (int, error) {
	c.writtenBytes += int64(len(data))
	c.updateProgress(c.writtenBytes, c.totalBytes)
	return len(data), nil
}
