package ingest

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/database"
)

// maxCommitTimeSkew is how far a commit time may be ahead of the server's clock.
const maxCommitTimeSkew = time.Minute

// transactionState is the transaction that is being published. Its buffers are reused.
type transactionState struct {
	envelope change.Envelope
	// pendingSources have not processed the transaction before.
	pendingSources []*sourceState
	// encoder is that of the last change, and matchingSources are the pendingSources that capture its table.
	encoder         *database.RowEncoder
	matchingSources []*sourceState
	afterID         []byte
}

// publishTransaction publishes tx for the sources that have not processed it. It returns ErrRestart if a gap in tx
// requires an automatic snapshot.
func (c *capture) publishTransaction(ctx context.Context, tx Transaction) error {
	current, envelope, info, hasRows := &c.current, &c.current.envelope, tx.Info(), tx.HasRows()
	current.pendingSources, current.encoder = current.pendingSources[:0], nil
	envelope.TimeMicros = c.sanitizeCommitTime(info.CommitTimeMicros)
	envelope.Version = change.Version{uint64(envelope.TimeMicros), 0}
	if info.IsReplicaLocal && !hasRows {
		envelope.TimeMicros = 0 // A replica's own maintenance is no evidence of how much it has replicated.
	}
	for _, source := range c.activeSources {
		if source.isCaughtUp || !tx.IsBefore(source.Processed) {
			current.pendingSources = append(current.pendingSources, source)
			envelope.Version[0] = max(envelope.Version[0], source.MajorVersion+1)
			envelope.TimeMicros = max(envelope.TimeMicros, source.MinEventTimeMicros)
		}
	}
	if len(current.pendingSources) > 0 && hasRows {
		envelope.Origin, envelope.File, envelope.Offset = c.config.db.Name, info.File, info.Offset
		envelope.GTID = tx.AppendID(envelope.GTID[:0])
		if err := tx.ReadChanges(c.visitChange); err != nil {
			return err
		}
	}
	needsSnapshot := false
	for _, source := range current.pendingSources {
		source.MajorVersion, source.MinEventTimeMicros = envelope.Version[0], envelope.TimeMicros
		for _, gap := range info.Gaps {
			if source.isAffectedBy(gap) {
				isAutomatic := !c.isBounded() && source.canAutoResnapshot(gap)
				c.recordGap(source, openGap{Table: gap.Table, Cause: gap.Cause, AutoResnapshot: isAutomatic})
				needsSnapshot = needsSnapshot || isAutomatic
			}
		}
	}
	c.updateCaughtUp()
	if needsSnapshot {
		return cmp.Or(c.saveCheckpoints(ctx), ErrRestart)
	}
	return nil
}

// sanitizeCommitTime returns 0 if commitMicros is in the server's future. A session can set such a timestamp, and
// it would end every grace period at once.
func (c *capture) sanitizeCommitTime(commitMicros int64) int64 {
	skewMicros := commitMicros - c.logEnd.NowMicros - maxCommitTimeSkew.Microseconds()
	if c.logEnd.NowMicros != 0 && skewMicros > 0 && skewMicros > time.Since(c.logEndTime).Microseconds() {
		return 0
	}
	return commitMicros
}

// publishChange publishes an update of a primary key as a delete followed by a create.
func (c *capture) publishChange(ctx context.Context, row RowChange) error {
	current, envelope, encoder := &c.current, &c.current.envelope, row.Encoder
	if encoder != current.encoder {
		c.selectTable(encoder)
	}
	envelope.RowIndex = envelope.Version[1]
	envelope.Version[1]++
	if len(current.matchingSources) == 0 {
		return nil
	}
	for _, source := range current.matchingSources {
		if err := source.waitForRateLimit(ctx); err != nil {
			return err
		}
	}
	envelope.Before, envelope.After = envelope.Before[:0], envelope.After[:0]
	if row.Before != nil {
		envelope.Op, envelope.ID = change.Delete, encoder.AppendID(envelope.ID[:0], row.Before)
		envelope.Before = encoder.AppendJSON(envelope.Before, row.Before)
	}
	if row.After != nil {
		current.afterID = encoder.AppendID(current.afterID[:0], row.After)
		switch {
		case row.Before == nil:
			envelope.Op = change.Create
		case bytes.Equal(envelope.ID, current.afterID):
			envelope.Op = change.Update
		default:
			if err := c.writer.Add(ctx, envelope); err != nil {
				return err
			}
			envelope.Op, envelope.Before = change.Create, envelope.Before[:0]
		}
		envelope.ID, current.afterID = current.afterID, envelope.ID
		envelope.After = encoder.AppendJSON(envelope.After, row.After)
	}
	return c.writer.Add(ctx, envelope)
}

// selectTable sets c.current.matchingSources for the table of encoder, and validates the table's primary key.
func (c *capture) selectTable(encoder *database.RowEncoder) {
	current, table := &c.current, encoder.TableName
	sources, isCached := c.sourcesByTable[encoder]
	if !isCached {
		sources = filterSlice(c.activeSources, func(source *sourceState) bool { return source.matchesTable(table) })
		c.sourcesByTable[encoder] = sources
	}
	current.encoder, current.matchingSources = encoder, current.matchingSources[:0]
	current.envelope.Schema, current.envelope.Table = table.Schema, table.Name
	for _, source := range sources {
		switch {
		case !slices.Contains(current.pendingSources, source):
		case encoder.KeyColumns == "":
			c.recordGap(source, openGap{Table: table, Cause: missingKeyCause})
		default:
			c.recordKeyColumns(source, table, encoder.KeyColumns)
			current.matchingSources = append(current.matchingSources, source)
		}
	}
}
