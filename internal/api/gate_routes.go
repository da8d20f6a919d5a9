package api

import (
	"cmp"
	"context"
	"net/http"

	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/query"
	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
)

func listGateRoutes(store *query.Store, commands *command.Service) []route {
	filterParameters := map[string]string{
		"topic": topicDescription, "team": teamDescription, "since": "maximum age, such as 1h (default: unlimited)",
	}
	parseFilter := func(r *http.Request) query.GateFilter {
		q := r.URL.Query()
		return query.GateFilter{Topic: q.Get("topic"), Team: q.Get("team"), Since: q.Get("since")}
	}
	return []route{
		{"GET /quality", auth.Viewer, "Get time series of the gate's checked and failed records",
			map[string]string{"topic": topicDescription, "team": teamDescription, "since": sinceDescription},
			handleQuery(func(ctx context.Context, q queryValues) (*query.Quality, error) {
				since, err := q.parseSince()
				if err != nil {
					return nil, err
				}
				return store.GetQuality(ctx, query.GateLabels{Topic: q.Get("topic"), Team: q.Get("team")}, since)
			})},
		{"GET /violations", auth.Viewer, "List the latest violations, newest first",
			map[string]string{
				"topic": topicDescription, "team": teamDescription, "since": sinceDescription,
				"field": "select by field name", "rule": "select by the violated rule",
				"limit": "maximum number of violations, up to 1,000 (the default)",
			},
			handleQuery(func(ctx context.Context, q queryValues) ([]violation.Violation, error) {
				since, sinceErr := q.parseSince()
				limit, limitErr := q.parseInt("limit", query.MaxViolations, query.MaxViolations)
				if err := cmp.Or(sinceErr, limitErr); err != nil {
					return nil, err
				}
				labels := query.GateLabels{Topic: q.Get("topic"), Team: q.Get("team"), Field: q.Get("field"), Rule: q.Get("rule")}
				return store.ListViolations(ctx, labels, since, limit)
			})},
		{"GET /violations/all", auth.Viewer, "Stream all violations, unordered and with possible duplicates", filterParameters,
			handleRequest(func(r *http.Request) (stream[violation.Violation], error) {
				return newStream(store.ScanViolations, parseFilter(r)), nil
			})},
		{"GET /violations/stats", auth.Viewer, "Stream the counts of checked and failed records by topic, team and rule",
			filterParameters, handleRequest(func(r *http.Request) (stream[violation.Rate], error) {
				return newListStream(store.ListGateRates, parseFilter(r)), nil
			})},
		{"GET /violations/{id}", auth.Viewer, "Get a violation with its sample record", filterParameters,
			handleRequest(func(r *http.Request) (violation.Violation, error) {
				return store.GetViolation(r.Context(), parseFilter(r), r.PathValue("id"))
			})},
		{"GET /quarantine", auth.Viewer, "Stream the quarantined records in any state, without their values", filterParameters,
			handleRequest(func(r *http.Request) (stream[quarantine.Record], error) {
				return newListStream(store.ListQuarantine, parseFilter(r)), nil
			})},
		{"POST /quarantine/redrive", auth.Member,
			"Revalidate quarantined records, write those that pass to their topics, and stream the results", nil,
			handleBody(func(_ context.Context, body command.QuarantineRedriveRequest) (stream[quarantine.Record], error) {
				return newListStream(commands.RedriveQuarantine, body), nil
			})},
	}
}
