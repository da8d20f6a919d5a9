// Package registry lists the stages of a plan, for the packages that need all of them.
package registry

import (
	"log/slog"
	"slices"
	"time"

	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/alert"
	"tallygate/stages/filter"
	"tallygate/stages/mapper"
	"tallygate/stages/match"
)

// ListStages returns the stages of p from upstream to downstream. database may be nil unless a stage of package
// mapper is to run. The filter and alert stages are for inspection only: see filter.NewLiveStage and alert.NewStages.
func ListStages(p *plan.Plan, database mapper.Database, log *slog.Logger) []*stages.Stage {
	all := append([]*stages.Stage{
		filter.NewStage(p), filter.NewBackfillStage(p),
		mapper.NewStage(p, database), mapper.NewRereadStage(p, database, time.Now, log),
		match.NewStage(p),
	}, alert.NewStages(p, nil, log)...)
	return slices.DeleteFunc(all, func(stage *stages.Stage) bool { return stage == nil })
}
