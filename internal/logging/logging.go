// Package logging limits the rate of repeated warnings.
package logging

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"
)

// NewRateLimited returns a logger that writes each distinct warning to log at most once per interval. Warnings are
// distinct if they differ in their message, or in the value of one of keyAttributes. Both must have few values,
// since each combination is retained. Other levels are not limited.
func NewRateLimited(log *slog.Logger, interval time.Duration, keyAttributes ...string) *slog.Logger {
	return slog.New(rateLimitedHandler{log.Handler(), interval, keyAttributes, new(sync.Map)})
}

type rateLimitedHandler struct {
	slog.Handler
	interval      time.Duration
	keyAttributes []string
	lastTimeByKey *sync.Map
}

func (h rateLimitedHandler) WithAttrs(attributes []slog.Attr) slog.Handler {
	h.Handler = h.Handler.WithAttrs(attributes)
	return h
}

func (h rateLimitedHandler) Handle(ctx context.Context, record slog.Record) error {
	if record.Level == slog.LevelWarn {
		key := record.Message
		for attribute := range record.Attrs {
			if slices.Contains(h.keyAttributes, attribute.Key) {
				key += " " + attribute.String()
			}
		}
		if lastTime, ok := h.lastTimeByKey.Load(key); ok && record.Time.Sub(lastTime.(time.Time)) < h.interval {
			return nil
		}
		h.lastTimeByKey.Store(key, record.Time)
	}
	return h.Handler.Handle(ctx, record)
}
