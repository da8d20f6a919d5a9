// Package watermark reads the watermarks that the match stage publishes, and diagnoses their lag. Stall
// notifications, status reports and breakers share it, so they are consistent.
package watermark

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/internal/sourcestate"
	"tallygate/internal/topics"
)

// Snapshot is a point-in-time view of the status topic, with the plan that interprets it.
type Snapshot struct {
	Plan *plan.Plan
	// Watermarks is keyed by the match stage's partition index, and Captures by "source/shard".
	Watermarks map[string]topics.Entry[event.MatchStatus]
	Captures   map[string]topics.Entry[sourcestate.Status]
}

func ReadSnapshot(statusStore *topics.Store, p *plan.Plan) (*Snapshot, error) {
	watermarks, err := topics.DecodeEntries[event.MatchStatus](statusStore, event.MatchStatusPrefix)
	if err != nil {
		return nil, err
	}
	captures, err := topics.DecodeEntries[sourcestate.Status](statusStore, sourcestate.KeyPrefix)
	return &Snapshot{p, watermarks, captures}, err
}

// GetSourceWatermark returns a source's minimum watermark over all partitions, or zero if a partition has none.
func (s *Snapshot) GetSourceWatermark(name string) time.Time {
	return s.getMinWatermark(func(status event.MatchStatus) int64 { return status.SourceWatermarks[name] })
}

// GetRuleWatermark returns a rule's minimum watermark over all partitions, or zero if a partition has none.
func (s *Snapshot) GetRuleWatermark(name string) time.Time {
	return s.getMinWatermark(func(status event.MatchStatus) int64 { return status.RuleWatermarks[name] })
}

func (s *Snapshot) getMinWatermark(selectMicros func(event.MatchStatus) int64) time.Time {
	partitionCount := s.Plan.GetConsumedLayout(plan.MatchStage).PartitionCount
	return ToTime(event.GetMinWatermark(s.Watermarks, partitionCount, selectMicros))
}

// ToTime converts a watermark in Unix microseconds. It returns zero for one that has not started.
func ToTime(micros int64) time.Time {
	if micros <= 0 {
		return time.Time{}
	}
	return time.UnixMicro(micros).UTC()
}

func (s *Snapshot) CountUnverifiable(rule string) (keyCount int64) {
	// s.Watermarks can have stale entries for the partitions of an earlier layout.
	for i := range s.Plan.GetConsumedLayout(plan.MatchStage).PartitionCount {
		keyCount += s.Watermarks[strconv.Itoa(i)].Value.UnverifiableCounts[rule]
	}
	return keyCount
}

// Lag has the watermark of a source or a rule, its stall threshold, and the probable cause if it lags.
type Lag struct {
	// Subject is "source NAME" or "rule NAME".
	Subject string
	// Watermark is zero if it has not started.
	Watermark    time.Time
	StalledAfter time.Duration
	// Cause is derived from the plan alone. CaptureCause, if set, is the more specific text from ingest. It can
	// contain host and user names, so it must not be returned to unauthenticated callers.
	Cause, CaptureCause string
}

// Exceeds reports whether the watermark has not started, or is more than limit behind now.
func (l Lag) Exceeds(limit time.Duration, now time.Time) bool {
	return l.Watermark.Before(now.Add(-limit))
}

func (l Lag) Describe(now time.Time) string {
	summary := "has not started"
	if !l.Watermark.IsZero() {
		lag := now.Sub(l.Watermark).Round(time.Second)
		summary = fmt.Sprintf("is %s behind, at %s", lag, l.Watermark.Format(time.RFC3339))
	}
	return fmt.Sprintf("its watermark %s; %s", summary, cmp.Or(l.CaptureCause, l.Cause))
}

func (s *Snapshot) GetSourceLag(source *plan.Source) Lag {
	lag := Lag{
		Subject: "source " + source.Name, Watermark: s.GetSourceWatermark(source.Name),
		StalledAfter: source.StalledAfter.Duration, Cause: s.getSourceCause(source),
	}
	var causes, progress []string
	for _, key := range slices.Sorted(maps.Keys(s.Captures)) {
		if strings.HasPrefix(key, source.Name+"/") {
			capture := s.Captures[key].Value
			causes, progress = append(causes, capture.Cause), append(progress, capture.Progress)
		}
	}
	lag.CaptureCause = joinDistinct(causes)
	if progressText := joinDistinct(progress); progressText != "" && lag.CaptureCause == "" {
		lag.CaptureCause = fmt.Sprintf("%s (ingest last reported: %s)", lag.Cause, progressText)
	}
	return lag
}

func joinDistinct(texts []string) string {
	return strings.Join(slices.Compact(slices.DeleteFunc(texts, func(text string) bool { return text == "" })), "; ")
}

func (s *Snapshot) getSourceCause(source *plan.Source) string {
	cause := "run `tallygate status` to check the workers and the lag of ingest, filter, map and match"
	switch {
	case source.IsImported():
		cause = "the next file has not been imported"
	case source.HasCapturer():
		cause = "its capturer has stopped, or sends no heartbeat while it is idle: set the source's `heartbeat` to a " +
			"heartbeat topic, or its `max_delay` to the capturer's maximum lag. " +
			"`tallygate status` shows the lag of filter, map and match"
	case source.HasOwnTopic():
		cause = "run `tallygate status` to check that topic " + source.Topic +
			" exists, and the workers and the lag of filter, map and match"
	}
	for _, stage := range []string{"filter", plan.MapStage, plan.MatchStage} {
		if s.Plan.Controls[stage].Paused {
			return "stage " + stage + " is paused; after it is resumed, " + cause
		}
	}
	return cause
}

// findRule returns the revision of a rule that receives changes, or nil if the plan lacks the rule. That is the live
// revision, unless it is frozen or absent, in which case isBackfilling is true.
func (s *Snapshot) findRule(name string) (rule *plan.Rule, isBackfilling bool) {
	if live := s.Plan.FindLiveRevision(name); live != nil && !live.Frozen {
		_, rule = s.Plan.FindRevision(live.ID)
		return rule, false
	}
	return s.Plan.FindRule(name), true
}

// GetSourceLags returns the Lag of the source of each side of a rule.
func (s *Snapshot) GetSourceLags(ruleName string) (lags []Lag) {
	if rule, _ := s.findRule(ruleName); rule != nil {
		for _, side := range rule.Sides {
			lags = append(lags, s.GetSourceLag(side.Source))
		}
	}
	return lags
}

// GetRuleLag returns a rule's Lag. excessLag is how far its watermark is behind the minimum watermark of its started
// sources, so 0 means that the sources account for all of the rule's lag.
func (s *Snapshot) GetRuleLag(name string, now time.Time) (lag Lag, excessLag time.Duration) {
	lag = Lag{Subject: "rule " + name, Watermark: s.GetRuleWatermark(name), Cause: "the rule has not been published"}
	rule, isBackfilling := s.findRule(name)
	if rule == nil {
		return lag, now.Sub(lag.Watermark)
	}
	lag.StalledAfter = GetMinStalledAfter(rule.Sides)
	lookupSides := slices.DeleteFunc(slices.Clone(rule.Sides), func(side *plan.Side) bool {
		return !side.Projection.CallsLookup
	})
	switch {
	case s.Plan.FindLiveRevision(name) == nil:
		lag.Cause = "the rule is new, and is still being built"
	case isBackfilling:
		lag.Cause = "the rule is frozen until its new revision is built"
	case len(lookupSides) > 0:
		lag.StalledAfter = GetMinStalledAfter(lookupSides)
		lag.Cause = "a change of side " + strings.Join(config.ListNames(lookupSides), " or ") +
			" waits in a delay topic of the map stage, because its lookup failed or found no row"
	default:
		lag.Cause = "the match stage has yet to apply earlier changes, or not every source has passed the end of a snapshot"
	}
	minWatermark := now
	for _, side := range rule.Sides {
		if watermark := s.GetSourceWatermark(side.Source.Name); !watermark.IsZero() && watermark.Before(minWatermark) {
			minWatermark = watermark
		}
	}
	return lag, max(0, minWatermark.Sub(lag.Watermark))
}

// GetMinStalledAfter returns the minimum stalled_after of the sources of sides, which must not be empty.
func GetMinStalledAfter(sides []*plan.Side) time.Duration {
	limit := sides[0].Source.StalledAfter.Duration
	for _, side := range sides {
		limit = min(limit, side.Source.StalledAfter.Duration)
	}
	return limit
}

// FindStall returns the Lag of a source of the rule, or of the rule itself, that exceeds its stalled_after at now.
// Each source has its own threshold, so that of a daily file does not mask a stopped database.
func (s *Snapshot) FindStall(ruleName string, now time.Time) (lag Lag, isStalled bool) {
	ruleLag, excessLag := s.GetRuleLag(ruleName, now)
	isRuleLagging := ruleLag.Exceeds(ruleLag.StalledAfter, now)
	for _, sourceLag := range s.GetSourceLags(ruleName) {
		// A frozen rule has verdicts up to its watermark although a source of its new revision has not started.
		if sourceLag.Exceeds(sourceLag.StalledAfter, now) && (!sourceLag.Watermark.IsZero() || isRuleLagging) {
			return sourceLag, true
		}
	}
	return ruleLag, excessLag > 0 && isRuleLagging
}
