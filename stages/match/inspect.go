package match

import (
	"math"

	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/stages/frame"
	"tallygate/state"
)

// This file has the queries of a dry run. They must be called between steps.

// Verdict is the externally visible state of a key.
type Verdict string

const (
	// VerdictOK means that all checks pass, or that no trigger side has a row.
	VerdictOK Verdict = "ok"
	// VerdictPending means that the key is in its grace period, or has a queued change or a pending re-read.
	VerdictPending Verdict = "pending"
	// VerdictCase means that the key has a published open case.
	VerdictCase Verdict = "case"
	// VerdictError means that a row or a check cannot be evaluated.
	VerdictError Verdict = "error"
	// VerdictUnverifiable means that rows are missing and cannot be restored.
	VerdictUnverifiable Verdict = "unverifiable"
	// VerdictUnknown means that the key has never had a row.
	VerdictUnknown Verdict = "unknown"
)

func (k *keyState) getVerdict() Verdict {
	switch {
	case k.status == statusUnverifiable:
		return VerdictUnverifiable
	case k.hasPublishedCase():
		return VerdictCase
	case k.status == statusFailing || k.status == statusOpen || k.rereadMicros != 0:
		return VerdictPending
	case k.status == statusError:
		return VerdictError
	case k.changedMicros == 0:
		return VerdictUnknown
	}
	return VerdictOK
}

type KeyStatus struct {
	Verdict Verdict
	// AppliedVerdict ignores the changes that the watermark has not passed.
	AppliedVerdict Verdict
	// Case is nil unless Verdict is VerdictCase.
	Case *event.Case
}

// InspectKeys returns the status of each of keys. It scans the rule's event queue once.
func (m *Matcher) InspectKeys(rule *plan.Rule, keys []string) map[string]KeyStatus {
	r, statuses := m.rulesByID[rule.ID], map[string]KeyStatus{}
	for _, name := range keys {
		r.key.load([]byte(name))
		verdict := r.key.getVerdict()
		statuses[name] = KeyStatus{verdict, verdict, r.key.getPublishedCase()}
	}
	r.queue.Walk(nil, math.MaxInt, func(item state.Item) {
		name := frame.PeekKey(item.Data)
		status, isRequested := statuses[string(name)]
		isFinal := status.Verdict == VerdictCase || status.Verdict == VerdictUnverifiable
		if isRequested && !isFinal && frame.Kind(item.Data[0]) == frame.KindRow {
			status.Verdict = VerdictPending
			statuses[string(name)] = status
		}
	})
	return statuses
}

func (m *Matcher) VisitOpenCases(rule *plan.Rule, visit func(*event.Case)) {
	m.rulesByID[rule.ID].walkKeys(prefixOpenCase, nil, math.MaxInt, func(k *keyState) {
		if c := k.getPublishedCase(); c != nil {
			visit(c)
		}
	})
}

// KeepsCase reports whether c, a case of another revision, would stay open if rule were promoted.
func (m *Matcher) KeepsCase(rule *plan.Rule, c *event.Case) bool {
	key := &m.rulesByID[rule.ID].key
	key.load([]byte(c.Key))
	return key.getCloseCause(c) == ""
}
