package server

import (
	"bytes"
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/stages"
)

const planPollInterval = 500 * time.Millisecond

// waitForPlan waits until publishAtStartup has succeeded and a plan exists. It returns the latest plan, and a channel
// that is closed when that plan is superseded.
func (s *Server) waitForPlan(ctx context.Context) (*plan.Plan, <-chan struct{}, error) {
	if err := waitForClose(ctx, s.startupPublishDone); err != nil {
		return nil, nil, err
	}
	for {
		planChanged := s.plans.WatchChanges()
		p, err := s.plans.GetLatest()
		if p != nil || err != nil {
			return p, planChanged, err
		}
		if err := waitForClose(ctx, planChanged); err != nil {
			return nil, nil, err
		}
	}
}

// pollPlans calls publishAtStartup until it has succeeded, and then keeps s.plans up to date.
func (s *Server) pollPlans(ctx context.Context) error {
	if !isClosed(s.startupPublishDone) {
		if err := s.publishAtStartup(ctx); err != nil {
			return err
		}
		close(s.startupPublishDone)
	}
	for loggedVersion := 0; ; {
		p, err := s.plans.FetchLatest(ctx)
		if err != nil {
			return err
		}
		if p != nil && p.Version != loggedVersion {
			loggedVersion = p.Version
			s.Log.Info("following the published topology", "version", p.Version)
		}
		if err := retry.WaitForTick(ctx, planPollInterval); err != nil {
			return err
		}
	}
}

// publishAtStartup publishes s.Config if no version exists. If versions exist, it publishes only when this process
// runs all roles, s.Config equals none of them, and the latest has OriginRun. A process that has only the proxy or
// console role never publishes.
func (s *Server) publishAtStartup(ctx context.Context) error {
	text, err := s.Config.MarshalRedacted()
	if err == nil {
		err = s.plans.Refresh(ctx)
	}
	isPipelineRole := func(role string) bool { return role != "proxy" && role != "console" }
	if err != nil || !slices.ContainsFunc(s.roles, isPipelineRole) {
		return err
	}
	versions := s.plans.ListVersions()
	wasPublished := slices.ContainsFunc(versions, func(v plan.Version) bool { return v.Text == text })
	switch last := len(versions) - 1; {
	case last < 0, s.hasAllRoles() && !wasPublished && versions[last].Origin == plan.OriginRun:
		return s.publishConfig(ctx, len(versions), s.Config)
	case versions[last].Text != text:
		s.Log.Warn("the file differs from the published topology, which remains in effect; "+
			"publish the file with `tallygate apply`", "version", len(versions))
	}
	return nil
}

// publishEdit publishes edited if this process runs all roles. It fails if that would overwrite a manually applied
// version that differs from previous.
func (s *Server) publishEdit(ctx context.Context, previous, edited *config.Topology) error {
	previousText, _ := previous.MarshalRedacted() // previous was validated when it was loaded.
	next, err := plan.NewUnpublishedVersion(edited)
	if err != nil || !s.hasAllRoles() {
		return err
	}
	if err := errors.Join(waitForClose(ctx, s.startupPublishDone), s.plans.Refresh(ctx)); err != nil {
		return err
	}
	versions := s.plans.ListVersions()
	switch latest := versions[len(versions)-1]; {
	case latest.Text == next.Text && (latest.SourceText == next.SourceText || latest.Origin != plan.OriginRun):
		return nil
	case latest.Text != previousText && latest.Origin != plan.OriginRun:
		return errors.New("another topology has been applied meanwhile: see `tallygate apply --dry-run`")
	}
	return s.publishConfig(ctx, len(versions), edited)
}

func (s *Server) publishConfig(ctx context.Context, baseVersion int, topology *config.Topology) error {
	author, _ := stages.GetProcessIdentity(s.DataDirectory)
	_, err := s.plans.PublishTopology(ctx, baseVersion, topology, plan.RebuildRequest{}, author, plan.OriginRun)
	if errors.Is(err, plan.ErrVersionConflict) { // Processes that start concurrently race to publish.
		return nil
	}
	return err
}

const (
	configPollInterval    = 250 * time.Millisecond
	configRejectedMessage = "the changed topology is rejected; the previous rules remain in effect"
)

// newConfigWatcher returns a service that reloads the config file when its content changes. It polls by path, so it
// also detects a rename, or the symlink swap of a Kubernetes ConfigMap.
func (s *Server) newConfigWatcher() service {
	path := s.Config.File
	handledText, _ := config.ReadText(path) // After an error, the first readable content counts as a change.
	initial, _ := config.Parse(path, handledText)
	return func(ctx context.Context) error {
		for previousText := handledText; retry.WaitForTick(ctx, configPollInterval) == nil; {
			text, err := config.ReadText(path)
			// Debounce: a partially written file can be valid and yet lack rules.
			isStable := bytes.Equal(text, previousText)
			previousText = text
			if !isStable || bytes.Equal(text, handledText) {
				continue
			}
			handledText = text
			if err == nil {
				err = s.reloadConfig(ctx, initial, text)
			}
			if err != nil && ctx.Err() == nil {
				s.Log.Error(configRejectedMessage, "error", err)
			}
		}
		return nil
	}
}

// reloadConfig makes text the local config, which supplies the published plan's secrets, and calls publishEdit.
// initial is the file's content at startup, or nil if that was invalid.
func (s *Server) reloadConfig(ctx context.Context, initial *config.Topology, text []byte) error {
	edited, err := config.Parse(s.Config.File, text)
	if err != nil {
		return err
	}
	if initial != nil && !reflect.DeepEqual([]any{initial.Kafka, initial.Console}, []any{edited.Kafka, edited.Console}) {
		return errors.New("a change to kafka or console needs a restart")
	}
	if s.hasRole("alert") {
		if err := checkAlertSecrets(edited); err != nil {
			return err
		}
	}
	edited.Kafka = s.Config.Kafka // The embedded broker's address is not in the file.
	previous := s.localConfig.Swap(edited)
	s.plans.SetLocalConfig(edited)
	return s.publishEdit(ctx, previous, edited)
}
