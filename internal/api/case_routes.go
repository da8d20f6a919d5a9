package api

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/query"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/trace"
)

const (
	defaultCasePageSize = 50
	maxCasePageSize     = 500
	// maxCaseOffset bounds the number of cases that one page request sorts.
	maxCaseOffset = 10_000
)

func listCaseRoutes(store *query.Store, commands *command.Service) []route {
	listParameters := map[string]string{"sort": "oldest (default), newest, or largest absolute difference first"}
	pageParameters := map[string]string{
		"sort":   "newest (default), oldest, or largest absolute difference first",
		"offset": "number of cases to skip, up to 10,000 (default: 0)",
		"limit":  "maximum number of cases, up to 500 (default: 50)",
	}
	maps.Copy(listParameters, caseindex.FilterKeys)
	maps.Copy(pageParameters, caseindex.FilterKeys)
	return []route{
		{"GET /cases", auth.Viewer, "List cases, including their failed checks and rows", listParameters,
			handleQuery(func(ctx context.Context, q queryValues) (*caseList, error) {
				return openCaseList(ctx, q, store.OpenCaseReader)
			})},
		{"GET /cases.csv", auth.Viewer, "Export cases as CSV that is safe to open in a spreadsheet", listParameters,
			handleQuery(func(ctx context.Context, q queryValues) (caseCSV, error) {
				list, err := openCaseList(ctx, q, store.OpenSummaryReader)
				return caseCSV{list}, err
			})},
		{"GET /cases/page", auth.Viewer,
			"Get a page of cases without checks and sides, and the totals of all pages; excludes shadow cases by default",
			pageParameters,
			handleQuery(func(ctx context.Context, q queryValues) (caseindex.Page, error) {
				filter, order, filterErr := parseCaseQuery(q, caseindex.OrderNewest)
				offset, offsetErr := q.parseInt("offset", 0, maxCaseOffset)
				limit, limitErr := q.parseInt("limit", defaultCasePageSize, maxCasePageSize)
				if err := cmp.Or(filterErr, offsetErr, limitErr); err != nil {
					return caseindex.Page{}, err
				}
				if !q.Has("shadow") { // Shadow cases would distort the page's count and total.
					filter.Shadow = new(false)
				}
				return store.GetCasePage(ctx, filter, order, offset, limit)
			})},
		{"GET /cases/revisions", auth.Viewer,
			"List the revision and current difference of cases, for the precondition of an action", caseindex.FilterKeys,
			handleQuery(func(ctx context.Context, q queryValues) ([]query.CaseRevision, error) {
				filter, err := caseindex.ParseFilter(q.Values, time.Now())
				if err != nil {
					return nil, err
				}
				return store.ListCaseRevisions(ctx, filter)
			})},
		{"GET /cases/{id}", auth.Viewer, "Get a case with its rows, actions and delivery history", nil,
			handlePath(store.GetCase)},
		{"GET /cases/{id}/present", auth.Viewer, "Get the latest change of each row of a case's key", nil,
			handlePath(func(ctx context.Context, id string) (*trace.CurrentRows, error) {
				return trace.ReadCurrentRows(ctx, store, id)
			})},
		{"POST /actions", auth.Member,
			"Acknowledge, assign, comment on or accept cases; 409 if a case is closed or a precondition does not hold", nil,
			handleBody(commands.ApplyAction)},
		{"GET /unverifiable", auth.Viewer, "List unverifiable keys with their causes, sorted by rule and key",
			map[string]string{
				"rule": ruleDescription, "team": teamDescription, "offset": offsetDescription, "limit": limitDescription,
			},
			handleQuery(func(ctx context.Context, q queryValues) (query.UnverifiablePage, error) {
				offset, limit, err := q.parsePaging()
				if err != nil {
					return query.UnverifiablePage{}, err
				}
				return store.ListUnverifiable(ctx, q.Get("rule"), q.Get("team"), offset, limit)
			})},
		{"GET /stats", auth.Viewer, "Get the counts of checked keys and cases, open amounts, and the gate's pass rate",
			map[string]string{
				"by": "comma-separated grouping fields: rule, team, day (default: all three)", "since": sinceDescription,
			},
			handleQuery(func(ctx context.Context, q queryValues) ([]*query.StatsRow, error) {
				since, err := q.parseSince()
				if err != nil {
					return nil, err
				}
				return store.ListStats(ctx, strings.Split(cmp.Or(q.Get("by"), "rule,team,day"), ","), since)
			})},
	}
}

func parseCaseQuery(q queryValues, defaultOrder string) (filter caseindex.Filter, order string, err error) {
	if order = cmp.Or(q.Get("sort"), defaultOrder); !slices.Contains(caseindex.Orders, order) {
		return filter, "", apierror.NewInvalid(
			"sort is %q; expected one of %s", order, strings.Join(caseindex.Orders, ", "))
	}
	filterValues := maps.Clone(q.Values)
	maps.DeleteFunc(filterValues, func(name string, _ []string) bool { return caseindex.FilterKeys[name] == "" })
	filter, err = caseindex.ParseFilter(filterValues, time.Now())
	return filter, order, err
}

// caseList is a List of unbounded length, which is read and written in batches.
type caseList struct {
	batch     []*caseindex.CaseView
	readBatch query.CaseReader
}

type caseCSV struct{ *caseList }

// openCaseList reads the first batch, so that an invalid request gets an error status.
func openCaseList(
	ctx context.Context, q queryValues, openReader func(caseindex.Filter, string) query.CaseReader,
) (*caseList, error) {
	filter, order, err := parseCaseQuery(q, caseindex.OrderOldest)
	if err != nil {
		return nil, err
	}
	list := &caseList{readBatch: openReader(filter, order)}
	list.batch, err = list.readBatch(ctx)
	return list, err
}

func (*caseList) describeContent() (string, reflect.Type) {
	return jsonContentType, reflect.TypeFor[List[*caseindex.CaseView]]()
}

func (l *caseList) writeTo(ctx context.Context, w http.ResponseWriter) {
	setContentHeaders(w, jsonContentType)
	l.writeBatches(ctx, w, writeJSONList)
}

func (caseCSV) describeContent() (string, reflect.Type) { return "text/csv", reflect.TypeFor[string]() }

func (l caseCSV) writeTo(ctx context.Context, w http.ResponseWriter) {
	setContentHeaders(w, "text/csv; charset=utf-8")
	w.Header().Set("Content-Disposition", `attachment; filename="cases.csv"`)
	l.writeBatches(ctx, w, caseindex.WriteCSV)
}

// writeBatches applies defaultTimeout to each batch. If one cannot be read, it aborts the response, so that a client
// cannot mistake a truncated list for a complete one.
func (l *caseList) writeBatches(
	ctx context.Context, w http.ResponseWriter, encode func(io.Writer, iter.Seq[*caseindex.CaseView]) error,
) {
	var readErr error
	buffered := bufio.NewWriterSize(w, streamBufferBytes)
	writeErr := encode(buffered, func(yield func(*caseindex.CaseView) bool) {
		for len(l.batch) > 0 && readErr == nil {
			for _, c := range l.batch {
				if !yield(c) {
					return
				}
			}
			batchCtx, cancel := context.WithTimeout(ctx, defaultTimeout)
			l.batch, readErr = l.readBatch(batchCtx)
			cancel()
		}
	})
	switch local, isLocal := w.(*localResponseWriter); {
	case writeErr != nil: // The client has disconnected.
	case readErr == nil:
		_ = buffered.Flush()
	case isLocal:
		_ = local.CloseWithError(readErr)
	default:
		panic(http.ErrAbortHandler)
	}
}

func writeJSONList(w io.Writer, items iter.Seq[*caseindex.CaseView]) error {
	_, _ = io.WriteString(w, `{"items":[`) // w is a bufio.Writer, so the next write repeats any error.
	separator := ""
	for item := range items {
		encoded, _ := json.Marshal(item) // The item was decoded from JSON.
		if _, err := fmt.Fprintf(w, "%s%s", separator, encoded); err != nil {
			return err
		}
		separator = ","
	}
	_, err := io.WriteString(w, "]}\n")
	return err
}
