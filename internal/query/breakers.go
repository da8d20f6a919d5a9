package query

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/retry"
	"tallygate/internal/status"
	"tallygate/internal/topics"
)

// UnknownState is the state of a breaker that has no recorded trip while a pipeline fault could be hiding one.
const UnknownState = "unknown"

const (
	// healthSampleInterval is how long all requests share one sample, which bounds the load of polling on Kafka.
	healthSampleInterval = 500 * time.Millisecond
	// healthConfirmTimeout allows for one commit each by the route and group stages.
	healthConfirmTimeout = 2500 * time.Millisecond
)

// BreakerStatus is a breaker's latest trip or reset. If Cause is set, State is UnknownState.
type BreakerStatus struct {
	event.Breaker
	Cause string `json:"cause,omitempty"`
}

func (b BreakerStatus) CheckKnown() error {
	if b.State != UnknownState {
		return nil
	}
	return fmt.Errorf("the state of the breaker of %s is unknown, because %s", b.Rule, b.Cause)
}

// ListBreakers returns the configured breakers, and the tripped ones that are no longer configured, sorted by rule.
func (s *Store) ListBreakers(ctx context.Context) ([]BreakerStatus, error) {
	return s.readBreakerStatuses(ctx, func() ([]event.Breaker, error) { return s.listBreakerRecords(ctx) })
}

func (s *Store) GetBreaker(ctx context.Context, rule string) (BreakerStatus, error) {
	statuses, err := s.readBreakerStatuses(ctx, func() ([]event.Breaker, error) {
		breaker, err := s.GetBreakerRecord(ctx, rule)
		return []event.Breaker{breaker}, err
	})
	if err != nil {
		return BreakerStatus{}, err
	}
	return statuses[0], nil
}

// readBreakerStatuses checks the pipeline's health only for armed breakers, so that a failed check cannot hide a
// recorded trip.
func (s *Store) readBreakerStatuses(
	ctx context.Context, readRecords func() ([]event.Breaker, error),
) (statuses []BreakerStatus, err error) {
	readTime := time.Now()
	breakers, err := readRecords()
	var armedRules []string
	for _, breaker := range breakers {
		if breaker.State == event.BreakerArmed {
			armedRules = append(armedRules, breaker.Rule)
		}
	}
	var causes map[string]string
	if err == nil && len(armedRules) > 0 {
		var sampleTime time.Time
		causes, sampleTime, err = s.findBreakerFaults(ctx, armedRules)
		if err == nil && sampleTime.After(readTime) { // A sample is valid only for records that are read after it.
			breakers, err = readRecords()
		}
	}
	for _, breaker := range breakers {
		result := BreakerStatus{Breaker: breaker}
		if breaker.State == event.BreakerArmed && causes[breaker.Rule] != "" {
			result.State, result.Cause = UnknownState, causes[breaker.Rule]
		}
		statuses = append(statuses, result)
	}
	return statuses, err
}

func (s *Store) listBreakerRecords(ctx context.Context) ([]event.Breaker, error) {
	// Cached metadata could wrongly report the topic as absent, which would read as "no trip". Once the topic exists,
	// its leader gives the end offset.
	if err := s.client.EnsureTopics(ctx, s.client.Topics.Breakers); err != nil {
		return nil, err
	}
	byRule := map[string]event.Breaker{}
	err := s.breakers.WithLock(ctx, func(table *event.BreakerTable, cursor topics.Cursor) error {
		err := s.catchUp(ctx, s.client.Topics.Breakers, time.Time{}, cursor, newDecodingVisitor("a breaker", table.Apply))
		maps.Copy(byRule, table.Latest)
		return err
	})
	if err != nil {
		return nil, err
	}
	rules := s.GetConfig().Rules
	maps.DeleteFunc(byRule, func(name string, breaker event.Breaker) bool {
		rule := config.Find(rules, name)
		return breaker.State != event.BreakerTripped && (rule == nil || rule.Breaker == nil)
	})
	for _, rule := range rules {
		if breaker, found := byRule[rule.Name]; found {
			breaker.Team = rule.Team // The rule's team may have changed since the record was written.
			byRule[rule.Name] = breaker
		} else if rule.Breaker != nil {
			byRule[rule.Name] = event.Breaker{Version: 1, Rule: rule.Name, Team: rule.Team, State: event.BreakerArmed}
		}
	}
	return slices.SortedFunc(maps.Values(byRule), func(a, b event.Breaker) int { return cmp.Compare(a.Rule, b.Rule) }), nil
}

// GetBreakerRecord returns the stored state of the breaker of rule, without a health check. It returns ErrNotFound
// if rule has no breaker, so that a typo in a payout service is not mistaken for "armed".
func (s *Store) GetBreakerRecord(ctx context.Context, rule string) (event.Breaker, error) {
	breakers, err := s.listBreakerRecords(ctx)
	if i := slices.IndexFunc(breakers, func(b event.Breaker) bool { return b.Rule == rule }); i >= 0 {
		return breakers[i], nil
	}
	return event.Breaker{}, cmp.Or(err, apierror.NewNotFound("no rule named %q has a breaker", rule))
}

type breakerHealth struct {
	monitor status.BreakerMonitor
	// sampleTime is when the latest sample was completed.
	sampleTime time.Time
}

// withBreakerHealth calls use with a monitor whose latest sample is at most healthSampleInterval old.
func (s *Store) withBreakerHealth(ctx context.Context, use func(*breakerHealth)) error {
	return s.breakerHealth.WithLock(ctx, func(health *breakerHealth, _ topics.Cursor) error {
		if time.Since(health.sampleTime) >= healthSampleInterval {
			watermarks, err := s.readWatermarks(ctx)
			if err != nil {
				return err
			}
			p := watermarks.Plan
			sample, err := status.ReadBreakerSample(ctx, s.client.WithTopics(p.Topics), watermarks, s.ListStages(p))
			if err != nil {
				return err
			}
			health.monitor.AddSample(sample)
			health.sampleTime = time.Now()
		}
		use(health)
		return nil
	})
}

// findBreakerFaults returns, for each of rules, why its breaker may have missed a trip, or "". While a fault is
// transient, it takes further samples for up to healthConfirmTimeout.
func (s *Store) findBreakerFaults(
	ctx context.Context, rules []string,
) (causes map[string]string, sampleTime time.Time, err error) {
	causes = map[string]string{}
	deadline := time.Now().Add(healthConfirmTimeout)
	for err == nil {
		hasTransientFault := false
		err = s.withBreakerHealth(ctx, func(health *breakerHealth) {
			sampleTime = health.sampleTime
			for _, rule := range rules {
				cause, isTransient := health.monitor.FindFault(rule, time.Now())
				causes[rule], hasTransientFault = cause, hasTransientFault || isTransient
			}
		})
		nextSampleTime := sampleTime.Add(healthSampleInterval)
		if err != nil || !hasTransientFault || nextSampleTime.After(deadline) {
			break
		}
		err = retry.Sleep(ctx, time.Until(nextSampleTime))
	}
	return causes, sampleTime, err
}
