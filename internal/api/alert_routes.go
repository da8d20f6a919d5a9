package api

import (
	"cmp"
	"context"

	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/event"
	"tallygate/internal/query"
)

// BreakerState is the only information about a breaker that an anonymous caller can read.
type BreakerState struct {
	Rule    string `json:"rule"`
	Tripped bool   `json:"tripped"`
}

func listAlertRoutes(store *query.Store, commands *command.Service) []route {
	return []route{
		{"GET /silences", auth.Viewer, "List the active silences, oldest first",
			map[string]string{"all": "true includes expired silences"},
			handleQuery(func(ctx context.Context, q queryValues) ([]query.SilenceStatus, error) {
				includeExpired, err := q.parseBool("all")
				if err != nil {
					return nil, err
				}
				return store.ListSilences(ctx, includeExpired)
			})},
		{"POST /silences", auth.Member, "Create a silence that starts now; requires exactly one of for and until", nil,
			handleBody(commands.AddSilence)},
		{"GET /silences/{id}", auth.Viewer, "Get a silence and the notifications that it has suppressed", nil,
			handlePath(store.GetSilence)},
		{"POST /silences/{id}/end", auth.Member,
			"Expire a silence now, and get the notifications that it suppressed; 409 if it has already ended", nil,
			handlePathAndBody(commands.EndSilence)},

		{"GET /breakers", auth.Viewer, "List the breakers with their states: armed, tripped or unknown", nil,
			handleCall(store.ListBreakers)},
		{"GET /breakers/{rule}", auth.Viewer, "Get a rule's breaker with its latest trip or reset", nil,
			handlePath(store.GetBreaker)},
		{"GET /breakers/{rule}/state", auth.Anyone,
			"Poll whether a rule's breaker has tripped; 503 if its state is unknown", nil,
			handlePath(func(ctx context.Context, rule string) (BreakerState, error) {
				breaker, err := store.GetBreaker(ctx, rule)
				return BreakerState{breaker.Rule, breaker.State == event.BreakerTripped}, cmp.Or(err, breaker.CheckKnown())
			}).withTimeout(breakerPollTimeout)},
		{"POST /breakers/{rule}/reset", auth.Member,
			"Reset a breaker; 409 if it has not tripped, or if trip is not its current trip", nil,
			handlePathAndBody(commands.ResetBreaker)},

		{"GET /receivers", auth.Viewer, "List the receivers with their teams and intervals, without secrets", nil,
			handleCall(func(context.Context) ([]query.Receiver, error) { return store.ListReceivers(), nil })},
		{"POST /receivers/{name}/test", auth.Member,
			"Send a test notification, or preview its body; 200 even if the delivery fails, 409 if a secret is missing", nil,
			handlePathAndBody(commands.TestReceiver)},
	}
}
