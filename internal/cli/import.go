package cli

import (
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strconv"

	"github.com/spf13/cobra"

	"tallygate/ingest/fileimport"
	"tallygate/internal/api"
	"tallygate/internal/command"
)

func (a *app) newImportCommand() *cobra.Command {
	var request command.ImportRequest
	cmd := newCommand("import SOURCE FILE --through TIME", "Import a settlement file, and advance its source's watermark",
		func(args []string) error {
			if _, err := command.ParsePeriodEnd("--through", request.PeriodEnd); err != nil {
				return err
			}
			file, err := os.Open(args[1])
			if err != nil {
				return err
			}
			defer file.Close()
			fileName := filepath.Base(args[1])
			path := api.BuildPath(url.Values{
				"name": {fileName}, "through": {request.PeriodEnd}, "replaces": {request.ReplacedFileName},
				"add": {strconv.FormatBool(request.IsAdditional)},
			}, "sources", args[0], "import")
			var result fileimport.Result
			if err := a.callAPI(path, &uploadBody{a.newProgressReader(file), file, a}, &result); err != nil {
				return err
			}
			return a.printTextOrJSON(formatImportResult(fileName, result), result)
		})
	cmd.Long = `Import a settlement file atomically, and advance its source's watermark to the end of the period that the file
covers. Importing the same file again adds no rows. A corrected file replaces its earlier version.`
	cmd.Example = formatExamples("import psp 2024-01-31.csv --through 2024-02-01T00:00:00+08:00",
		"import psp fixed.csv --through 2024-02-01T00:00:00+08:00 --replaces 2024-01-31.csv")
	cmd.Annotations = map[string]string{interruptHintKey: "an import is atomic; run the same command again"}
	flags := cmd.Flags()
	flags.StringVar(&request.PeriodEnd, "through", "",
		"end of the file's period: a time (UTC unless it has an offset), a date (its start), or now (required)")
	flags.StringVar(&request.ReplacedFileName, "replaces", "", "name of the earlier file that this file corrects")
	flags.BoolVar(&request.IsAdditional, "add", false,
		"declare that this file corrects no earlier file, however similar they are")
	cmd.MarkFlagsOneRequired("through")
	cmd.MarkFlagsMutuallyExclusive("replaces", "add")
	return cmd
}

// uploadBody reads a file with a progress bar. It implements io.Seeker, so that a handler in this process does not
// copy it to disk.
type uploadBody struct {
	io.Reader
	file *os.File
	app  *app
}

func (u *uploadBody) Seek(offset int64, whence int) (int64, error) {
	position, err := u.file.Seek(offset, whence)
	if err != nil {
		return 0, fmt.Errorf("%s is read twice, so it cannot be a pipe", u.file.Name())
	}
	u.Reader = u.app.newProgressReader(u.file)
	return position, nil
}

// Close prevents net/http from wrapping the body in a type without Seek. The command closes the file.
func (*uploadBody) Close() error { return nil }

func formatImportResult(fileName string, result fileimport.Result) string {
	summary := fmt.Sprintf("%d rows imported", result.AddedCount)
	if result.IsResumed {
		summary = fmt.Sprintf("an interrupted import is finished: %d rows", result.RowCount)
	} else if result.ReplacedFileName != "" {
		summary = fmt.Sprintf("replaces %s: %d rows added, %d retracted, %d unchanged",
			result.ReplacedFileName, result.AddedCount, result.RetractedCount, result.RowCount-result.AddedCount)
	}
	return sanitizeValue(fileName+": "+summary) + "; the watermark is at " + sanitizeValue(result.Watermark) + "\n"
}
