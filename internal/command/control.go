package command

import (
	"cmp"
	"context"
	"strings"

	"tallygate/ingest"
	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/internal/suggest"
	"tallygate/stages"
)

// ControlRequest is a partial update of the Control of a stage or a source. A nil field is left unchanged.
type ControlRequest struct {
	Paused *bool `json:"paused,omitempty"`
	Limit  *int  `json:"limit,omitempty"`
}

type Control struct {
	Paused bool `json:"paused"`
	// Limit is the maximum number of inputs or rows per second, or 0 for no limit.
	Limit int `json:"limit"`
}

func (r ControlRequest) validate() error {
	switch {
	case r.Paused == nil && r.Limit == nil:
		return apierror.NewInvalid("the request requires paused or limit")
	case r.Limit != nil && *r.Limit < 0:
		return apierror.NewInvalid("limit is %d; expected a positive rate, or 0 for none", *r.Limit)
	}
	return nil
}

func (r ControlRequest) applyTo(paused *bool, limit *int) {
	*paused, *limit = *cmp.Or(r.Paused, paused), *cmp.Or(r.Limit, limit)
}

// ControlStage pauses, resumes or rate-limits the stage with name in every process.
func (s *Service) ControlStage(ctx context.Context, name string, request ControlRequest) (result Control, err error) {
	p, err := s.store.FetchPublishedPlan(ctx)
	if err == nil {
		_, err = s.store.FindStage(p, name)
	}
	if err := cmp.Or(request.validate(), err); err != nil {
		return result, err
	}
	err = s.store.Plans.UpdateState(ctx, func(state *plan.State) {
		if state.Controls == nil {
			state.Controls = map[string]stages.Control{}
		}
		control := state.Controls[name]
		request.applyTo(&control.Paused, &control.Rate)
		state.Controls[name], result = control, Control{control.Paused, control.Rate}
	})
	return result, err
}

// ControlSource pauses, resumes or rate-limits the capture of the database source with name.
func (s *Service) ControlSource(ctx context.Context, name string, request ControlRequest) (Control, error) {
	if err := request.validate(); err != nil {
		return Control{}, err
	}
	return s.updateSourceControl(ctx, name, "", func(c *ingest.Control) { request.applyTo(&c.Paused, &c.RowsPerSecond) })
}

type SnapshotRequest struct {
	// Table is one SCHEMA.TABLE of the source. If it is empty, the snapshot covers the tables that have stalled the
	// source's watermark or, if there are none, all its tables.
	Table string `json:"table,omitempty"`
}

// RequestSnapshot records request for the source with name. The ingest role executes it asynchronously.
func (s *Service) RequestSnapshot(ctx context.Context, name string, request SnapshotRequest) (Control, error) {
	return s.updateSourceControl(ctx, name, request.Table, func(c *ingest.Control) { c.RequestSnapshot(request.Table) })
}

// updateSourceControl calls update on the control of the source with name. table must be empty or one of its tables.
func (s *Service) updateSourceControl(
	ctx context.Context, name, table string, update func(*ingest.Control),
) (result Control, err error) {
	p, err := s.store.Plans.FetchEffective(ctx)
	if err != nil {
		return result, err
	}
	source, err := FindSource(p.Topology, name)
	if err != nil {
		return result, err
	}
	if database := config.Find(p.Topology.Databases, source.Database); database == nil || len(database.URL) == 0 {
		return result, apierror.NewInvalid("%s is not captured from a database server", name)
	}
	schema, tableName, _ := strings.Cut(table, ".")
	if table != "" && (tableName == "" || strings.ContainsAny(table, "*?[") || !source.MatchesTable(schema, tableName)) {
		return result, apierror.NewInvalid(
			"%s does not name one table of %s, which reads %s", table, name, source.Table)
	}
	err = ingest.UpdateControl(ctx, s.client.WithTopics(p.Topics), name, func(control *ingest.Control) {
		update(control)
		result = Control{control.Paused, control.RowsPerSecond}
	})
	return result, err
}

// FindSource returns the source of topology with name, or an ErrNotFound that suggests a similar name.
func FindSource(topology *config.Topology, name string) (*config.Source, error) {
	if source := config.Find(topology.Sources, name); source != nil {
		return source, nil
	}
	return nil, apierror.NewNotFound(
		"%s has no source named %q%s", topology.File, name, suggest.FormatHint(name, config.ListNames(topology.Sources)))
}
