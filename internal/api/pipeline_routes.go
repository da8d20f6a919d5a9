package api

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"reflect"

	"tallygate/ingest/fileimport"
	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/editor"
	"tallygate/internal/query"
	"tallygate/internal/trace"
	"tallygate/stages"
)

// DeadLetterPage is one page of the selected dead letters. Total and Revision cover all pages.
type DeadLetterPage struct {
	Items []stages.DeadLetter `json:"items"`
	Total int                 `json:"total"`
	// Revision identifies the selected set, for the precondition of a redrive or a discard.
	Revision string `json:"revision"`
}

func listPipelineRoutes(store *query.Store, commands *command.Service) []route {
	importHandler := handleRequest(func(r *http.Request) (fileimport.Result, error) {
		q := queryValues{r.URL.Query()}
		isAdditional, err := q.parseBool("add")
		if err != nil {
			return fileimport.Result{}, err
		}
		return commands.ImportFile(r.Context(), command.ImportRequest{
			SourceName: r.PathValue("name"), FileName: q.Get("name"), PeriodEnd: q.Get("through"),
			ReplacedFileName: q.Get("replaces"), IsAdditional: isAdditional,
		}, r.Body)
	})
	importHandler.requestType = reflect.TypeFor[io.Reader]()
	return []route{
		{"GET /status", auth.Viewer,
			"Get each stage's throughput and lag, each source's and rule's watermark (clock), and open case counts", nil,
			handleCall(store.GetStatus)},
		{"GET /names", auth.Viewer, "List the names of the rules, teams and gated topics", nil,
			handleCall(func(context.Context) (query.Names, error) { return store.ListNames(), nil })},
		{"GET /trace", auth.Viewer, "Trace one key or row through every stage",
			map[string]string{
				"key": "a rule's key, a primary key or a row id (required)", "rule": ruleDescription,
				"since": "scan all changes up to this age, such as 12h (default: a bounded search)",
			},
			handleQuery(func(ctx context.Context, q queryValues) (_ *trace.Trace, err error) {
				request := trace.Request{Key: q.Get("key"), Rule: q.Get("rule")}
				if q.Has("since") {
					if request.Since, err = q.parseSince(); err != nil {
						return nil, err
					}
				}
				return trace.BuildTrace(ctx, store, request)
			})},

		{"GET /dead-letters", auth.Viewer,
			"List pending dead letters without their records, by stage and then oldest first",
			map[string]string{
				"stage": "select by stage name", "rule": ruleDescription, "team": teamDescription,
				"keyless":   "true selects dead letters whose key is unknown; with rule, also those without a rule",
				"discarded": "true lists discarded dead letters instead",
				"offset":    offsetDescription, "limit": limitDescription,
			},
			handleQuery(func(ctx context.Context, q queryValues) (DeadLetterPage, error) {
				offset, limit, pagingErr := q.parsePaging()
				isKeyless, keylessErr := q.parseBool("keyless")
				isDiscarded, discardedErr := q.parseBool("discarded")
				if err := cmp.Or(pagingErr, keylessErr, discardedErr); err != nil {
					return DeadLetterPage{}, err
				}
				selector := query.DeadLetterSelector{Stage: q.Get("stage"), Rule: q.Get("rule"), Team: q.Get("team")}
				selector.Keyless = isKeyless
				selected, err := store.ListDeadLetters(ctx, selector, isDiscarded)
				items := selected[min(offset, len(selected)):min(offset+limit, len(selected))]
				return DeadLetterPage{append([]stages.DeadLetter{}, items...), len(selected), query.HashDeadLetterIDs(selected)}, err
			})},
		{"GET /dead-letters/{id}", auth.Viewer, "Get a dead letter with its record, which is redacted except for an admin",
			nil, handlePath(store.GetDeadLetter)},
		{"POST /dead-letters/redrive", auth.Member,
			"Write the inputs of dead letters back to their stages; 409 during a repartition, or if an input was too large", nil,
			handleBody(commands.RedriveDeadLetters)},
		{"POST /dead-letters/discard", auth.Member,
			"Discard dead letters without processing them; 409 if a precondition does not hold", nil,
			handleBody(commands.DiscardDeadLetters)},

		{"POST /stages/{name}/control", auth.Admin, "Pause, resume or rate-limit a stage in every process", nil,
			handlePathAndBody(commands.ControlStage)},
		{"GET /stages/{name}/input", auth.Admin, "Stream the input of a stage",
			map[string]string{
				"from":   "start position: a time, an age, or an offset in each partition (default: the log end)",
				"exit":   "true stops at the current log end",
				"clocks": "true includes watermarks and plan barriers",
			},
			handleRequest(func(r *http.Request) (stream[query.StageInput], error) {
				request, err := parseTapRequest(r.PathValue("name"), queryValues{r.URL.Query()})
				return newStream(store.TapStage, request), err
			})},

		{"POST /sources/{name}/control", auth.Admin, "Pause, resume or rate-limit the capture of a database source", nil,
			handlePathAndBody(commands.ControlSource)},
		{"POST /sources/{name}/snapshot", auth.Admin, "Request a new snapshot of a database source or of one of its tables",
			nil, handlePathAndBody(commands.RequestSnapshot)},
		{"POST /sources/{name}/import", auth.Admin, "Import the body as a file of a file source, and advance its watermark",
			map[string]string{
				"name":     "the file name (required)",
				"through":  "the end of the period that the file covers: a time, a date, or now (required)",
				"replaces": "the name of an earlier file that this file corrects",
				"add":      "true declares that the file corrects no earlier file, however similar they are",
			},
			importHandler.withTimeout(importTimeout)},
	}
}

func parseTapRequest(stage string, q queryValues) (query.TapRequest, error) {
	stopsAtEnd, exitErr := q.parseBool("exit")
	includesWatermarks, watermarksErr := q.parseBool("clocks")
	request := query.TapRequest{Stage: stage, StopsAtEnd: stopsAtEnd, IncludesWatermarks: includesWatermarks}
	if q.Get("from") != "" {
		from, err := editor.ParseBound("from", q.Get("from"))
		if err != nil {
			return request, err
		}
		request.From = &from
	}
	return request, cmp.Or(exitErr, watermarksErr)
}
