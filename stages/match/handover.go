package match

import (
	"encoding/binary"
	"math"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages/migration"
)

// This file transfers a rule's cases when a backfilled revision is promoted, and closes them when the rule is removed.

// isCaughtUp reports whether r has processed all events before the start of its backfill. It does not wait for a
// missing file, unless the live revision's watermark is later than that file's source.
func (m *Matcher) isCaughtUp(r *ruleState) bool {
	startMicros := m.plan.Backfill.StartTime.UnixMicro()
	targetMicros := startMicros
	for _, side := range r.Sides {
		if side.Source.IsImported() {
			targetMicros = min(targetMicros, m.watermarks.Get(side.Source.ID).TimeMicros)
		}
	}
	if live := m.findLiveRule(r.Name); live != nil {
		targetMicros = max(targetMicros, min(startMicros, live.watermark.TimeMicros))
	}
	return m.watermarks.Get(r.ID).TimeMicros > 0 && r.processedMicros >= targetMicros
}

// newLivePhase is newPhase for a step that publishes. The active plan can still have r as backfilling, and any phase
// can be the first after a restart.
func (r *ruleState) newLivePhase(name string, step migration.Step) migration.Phase {
	return r.newPhase(name, func(cursor []byte) []byte {
		r.isBackfilling = false
		return step(cursor)
	})
}

// listHandoverPhases returns the phases that promote r. predecessor is nil for a new rule.
func (r *ruleState) listHandoverPhases(predecessor *ruleState) (phases []migration.Phase) {
	if predecessor != nil {
		phases = append(phases,
			r.newLivePhase("inherit-cases", predecessor.newKeyStep(prefixOpenCase, r.inheritCase)),
			r.newLivePhase("inherit-unverifiable", predecessor.newKeyStep(prefixUnverifiable, r.inheritUnverifiable)))
	}
	return append(phases,
		r.newLivePhase("repeat-rereads", r.newKeyStep(prefixReread, (*keyState).repeatRereadRequest)),
		r.newLivePhase("reopen-cases", func(cursor []byte) []byte {
			return r.shard.Walk(r.buildClosedCaseKey(nil), cursor, r.matcher.StepBudgetBytes, r.reopenCase)
		}),
		r.newLivePhase("publish-cases", r.newKeyStep(prefixOpenCase, (*keyState).publishBackfilledCase)),
		r.newLivePhase("publish-unverifiable", r.newKeyStep(prefixUnverifiable, func(k *keyState) {
			k.publishUnverifiable(k.loadUnverifiableTime(), false)
		})))
}

// getCloseCause returns the reason why promoting the key's revision closes the predecessor's case c, or "".
func (k *keyState) getCloseCause(c *event.Case) string {
	switch {
	case k.status == statusUnverifiable:
		return k.describeUnverifiable()
	case c.Shadow != k.rule.Shadow || k.status == statusPassing && k.rereadMicros == 0:
		return "the rule was edited"
	}
	return ""
}

// adoptCase makes c the key's published case, replacing any case that the backfill opened.
func (k *keyState) adoptCase(c *event.Case) {
	if k.hasFlag(isCaseUnpublished) {
		k.rereadMicros = 0
	}
	k.status, k.sinceMicros = statusOpen, c.FailingSince.UnixMicro()
	k.changedMicros = max(k.changedMicros, k.sinceMicros)
	k.flags &^= isCaseUnpublished | isPreexistingFailure
	if c.Preexisting {
		k.flags |= isPreexistingFailure
	}
	k.storeCase(c)
}

// inheritCase adopts or closes the published case of old, a key of the predecessor.
func (r *ruleState) inheritCase(old *keyState) {
	c, key := old.getPublishedCase(), &r.key
	if c == nil {
		return
	}
	old.flushRevision()
	key.load(old.name)
	if cause := key.getCloseCause(c); cause != "" {
		old.closeCaseForEdit(c, cause)
		return
	}
	key.adoptCase(c)
	oldDifference := c.GetCurrentDifference()
	if oldFailures := old.listFailures(); oldFailures != nil { // A format 1 case has only its opening difference.
		oldDifference = getDifference(oldFailures)
	}
	if failures := key.listFailures(); failures != nil && getDifference(failures).Cmp(oldDifference) != 0 {
		key.publishRevision(r.watermark.TimeMicros - 1)
	} else if r.hasHistory(plan.SideHistory.IsUpgrade) {
		// Restoring from format 1 input discards its output, and can open a case that format 1 did not publish.
		key.publishCase(c)
	}
	key.save()
}

// inheritUnverifiable keeps the time of a key that is still unverifiable, which prevents a second notification.
func (r *ruleState) inheritUnverifiable(old *keyState) {
	r.key.load(old.name)
	if r.key.status == statusUnverifiable && old.rule.Shadow == r.Shadow {
		r.key.storeUnverifiableTime(old.loadUnverifiableTime())
	} else {
		old.publishUnverifiable(old.rule.watermark.TimeMicros, true)
	}
}

// publishBackfilledCase publishes a case that only the new revision has, after a re-read if one is possible.
func (k *keyState) publishBackfilledCase() {
	if !k.hasFlag(isCaseUnpublished) || k.rereadMicros != 0 {
		return
	}
	c := k.loadCase()
	if c.OpenedAt.Before(k.rule.matcher.plan.Backfill.StartTime) {
		c.Initial, k.flags = true, k.flags|isInitialFailure
	}
	k.openCase(c, max(k.rule.watermark.TimeMicros, k.changedMicros))
}

// buildClosedCaseKey returns the storage key of a case that an edit closed. It has the hash of the rule's name, so it
// outlives the revision. The value is the revision's fingerprint, the hash of the key's rows, and the case.
func (r *ruleState) buildClosedCaseKey(name []byte) []byte {
	return append(binary.BigEndian.AppendUint64([]byte{prefixClosedCase}, xxhash.Sum64String(r.Name)), name...)
}

// closeCaseForEdit publishes the resolution of c, and stores c so that a rollback can reopen it.
func (k *keyState) closeCaseForEdit(c *event.Case, cause string) {
	k.flushRevision()
	k.publishResolution(c, max(k.rule.watermark.TimeMicros, c.OpenedAt.UnixMicro()), cause)
	value := binary.AppendUvarint(varint.AppendBytes(nil, k.rule.getFingerprint()), k.hashRows())
	k.rule.shard.Set(k.rule.buildClosedCaseKey(k.name), append(value, c.Encode()...))
}

// hashRows returns an order-independent hash of the live rows.
func (k *keyState) hashRows() (hash uint64) {
	k.visitRows(func(r *row) {
		if r.isLive() {
			hash += xxhash.Sum64(slices.Concat([]byte{byte(r.sideIndex)}, r.id, r.fields))
		}
	})
	return hash
}

// reopenCase reopens the case in a value of closeCaseForEdit, if it has the fingerprint of r and its key still fails.
func (r *ruleState) reopenCase(name, value []byte) {
	key, reader := &r.key, varint.NewReader(value)
	if string(reader.ReadBytes()) != r.getFingerprint() {
		return
	}
	rowsHash := reader.ReadUvarint()
	c, err := event.DecodeCase(reader.GetRemaining())
	r.shard.SetError(err)
	r.shard.Delete(r.buildClosedCaseKey(name))
	key.load(name)
	if err != nil || key.status != statusFailing && !key.hasFlag(isCaseUnpublished) {
		return
	}
	c.State, c.ClosedAt, c.CloseCause, c.ReopenCount = event.CaseOpen, time.Time{}, "", c.ReopenCount+1
	key.adoptCase(c)
	if key.hashRows() != rowsHash {
		key.publishRevision(key.changedMicros)
	} else {
		key.republishCase(c, r.Team)
	}
	key.save()
}

// newTransferPhase returns the phase that reassigns the open cases of r to team.
func (r *ruleState) newTransferPhase(team string) migration.Phase {
	return r.newLivePhase("transfer-cases", r.newKeyStep(prefixOpenCase, func(k *keyState) {
		if c := k.getPublishedCase(); c != nil && c.Team != team {
			k.republishCase(c, team)
		}
	}))
}

func (r *ruleState) listRemovalPhases() []migration.Phase {
	return []migration.Phase{
		r.newPhase("close-cases", r.newKeyStep(prefixOpenCase, func(k *keyState) {
			if c := k.getPublishedCase(); c != nil {
				k.closeCaseForEdit(c, "the rule was removed")
			}
		})),
		r.newPhase("clear-unverifiable", r.newKeyStep(prefixUnverifiable, func(k *keyState) {
			k.publishUnverifiable(r.watermark.TimeMicros, true)
		})),
	}
}

// deleteState is a migration.Step.
func (r *ruleState) deleteState([]byte) []byte {
	r.flushCounts(math.MaxInt64)
	for _, prefix := range []byte{
		prefixKey, prefixRow, prefixOpenCase, prefixUnverifiable, prefixReread,
		prefixTruncations, prefixWatermark, prefixQueue, prefixCounts,
	} {
		r.shard.DeletePrefix(r.appendPrefix(nil, prefix))
	}
	return nil
}
