package caseindex

import (
	"errors"
	"fmt"
	"time"

	"tallygate/internal/codec"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/varint"
)

// SummaryDecoder decodes only the fields of a case that Index stores, which is several times faster than
// event.DecodeCase. The zero value is ready to use.
type SummaryDecoder struct{ json codec.JSONDecoder }

// Decode decodes a record value of the cases topic, except for Failures, LatestFailures and Sides.
func (d *SummaryDecoder) Decode(value []byte) (*event.Case, error) {
	d.json.IsLenient = true
	record, err := d.json.Parse(value)
	if err != nil {
		return nil, fmt.Errorf("cannot decode a case: %w", err)
	}
	version := int(record.Get("v").Int64())
	if err := varint.CheckVersion("a case", version, event.ReopenedFormatVersion); err != nil {
		return nil, err
	}
	c := &event.Case{
		Version: version, ID: record.Get("id").String(), Rule: record.Get("rule").String(), Key: record.Get("key").String(),
		State: record.Get("state").String(), Team: record.Get("team").String(), CloseCause: record.Get("cause").String(),
		Revision: record.Get("revision").Int64(), ReopenCount: record.Get("reopen_count").Int64(),
		Shadow: record.Get("shadow").Bool(), Initial: record.Get("initial").Bool(),
		Preexisting: record.Get("preexisting").Bool(), Unconfirmed: record.Get("unconfirmed").Bool(),
		FailedChecks: decodeStrings(record.Get("failed")), LatestFailedChecks: decodeStrings(record.Get("latest_failed")),
	}
	err = errors.Join(
		decodeOptionalTime(record.Get("since"), &c.FailingSince),
		decodeOptionalTime(record.Get("opened"), &c.OpenedAt),
		decodeOptionalTime(record.Get("closed"), &c.ClosedAt),
		c.Difference.UnmarshalText(record.Get("difference").Bytes()),
		decodeOptionalNumber(record.Get("latest_difference"), &c.LatestDifference),
		decodeOptionalNumber(record.Get("final_difference"), &c.FinalDifference))
	if err != nil {
		return nil, fmt.Errorf("cannot decode a case: %w", err)
	}
	return c, nil
}

func decodeOptionalTime(value codec.Value, target *time.Time) error {
	if !value.Exists() {
		return nil
	}
	return target.UnmarshalText(value.Bytes())
}

func decodeOptionalNumber(value codec.Value, target **decimal.Number) error {
	if !value.Exists() {
		return nil
	}
	*target = new(decimal.Number)
	return (*target).UnmarshalText(value.Bytes())
}

func decodeStrings(list codec.Value) (texts []string) {
	for item := range list.Items() {
		texts = append(texts, item.String())
	}
	return texts
}
