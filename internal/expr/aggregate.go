package expr

import (
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"strings"

	"cel.dev/cel-go/common/types"

	"tallygate/internal/decimal"
	"tallygate/internal/varint"
)

// aggregate is a subexpression of a check that is maintained incrementally over one side.
type aggregate struct {
	kind aggregateKind
	side int
	// field is set if the argument is side.field, which is read without the interpreter.
	field string
	// perRow returns one row's contribution, when evaluated with that row as the entire side. It is nil for
	// count(side).
	perRow planNode
}

// AggregateState holds one key's accumulators for all aggregates of a rule's checks.
type AggregateState struct {
	checks       *Checks
	accumulators []accumulator
}

// Reset clears the state and binds it to a rule's checks.
func (state *AggregateState) Reset(checks *Checks) {
	state.checks = checks
	state.accumulators = append(state.accumulators[:0], make([]accumulator, len(checks.aggregates))...)
}

// AddRow adds (sign 1) or retracts (sign -1) a row of a side.
func (state *AggregateState) AddRow(s *Scope, side int, row EncodedRow, sign int64) {
	for i := range state.checks.aggregates {
		if a := &state.checks.aggregates[i]; a.side == side && a.addRow(s, &state.accumulators[i], row, sign) != nil {
			state.accumulators[i].errorCount += sign
		}
	}
}

func (a *aggregate) addRow(s *Scope, acc *accumulator, row EncodedRow, sign int64) (errorValue Value) {
	if a.perRow == nil {
		acc.count += sign
		return nil
	}
	if a.field != "" && a.kind == aggregateSum {
		if n, ok := row.GetNumber(a.field); ok {
			acc.addNumber(n, sign)
			return nil
		}
	}
	singleRow := row // Only this copy escapes to the heap.
	if a.field != "" {
		return acc.addValue(a.kind, selectRowField(&singleRow, a.field), sign)
	}
	contribution := s.evalOnSingleRow(&singleRow, a.perRow)
	items, isList := asList(contribution)
	if !isList {
		return acc.addValue(a.kind, contribution, sign)
	}
	for _, item := range items {
		if errorValue := acc.addValue(a.kind, item, sign); errorValue != nil {
			return errorValue
		}
	}
	return nil
}

// getResult returns the value of aggregate i. It recomputes it from the side's rows if the accumulator is stale or has
// errors.
func (state *AggregateState) getResult(s *Scope, i int) Value {
	a, current := &state.checks.aggregates[i], &state.accumulators[i]
	if !current.isStale && current.errorCount == 0 {
		return current.getResult(a.kind)
	}
	rows, err := s.Sides.ListRows(a.side)
	if err != nil {
		return types.WrapErr(err)
	}
	var recomputed accumulator
	for _, row := range rows {
		if errorValue := a.addRow(s, &recomputed, row, 1); errorValue != nil {
			return errorValue
		}
	}
	*current = recomputed
	return current.getResult(a.kind)
}

func (state *AggregateState) AppendEncoded(dst []byte) []byte {
	dst = binary.AppendUvarint(dst, state.checks.fingerprint)
	for i := range state.accumulators {
		var start int
		dst, start = varint.BeginLengthPrefix(dst)
		dst = varint.EndLengthPrefix(state.accumulators[i].appendEncoded(dst), start)
	}
	return dst
}

// Restore is the inverse of AppendEncoded. If the state was encoded for different checks, its accumulators are marked
// stale.
func (state *AggregateState) Restore(checks *Checks, encoded []byte) error {
	state.Reset(checks)
	r := varint.NewReader(encoded)
	haveChecksChanged := r.ReadUvarint() != checks.fingerprint
	var err error
	for i := range state.accumulators {
		if haveChecksChanged {
			state.accumulators[i].isStale = true
		} else {
			err = errors.Join(err, state.accumulators[i].decode(checks.aggregates[i].kind, r.ReadBytes()))
		}
	}
	return err
}

type aggregateKind byte

const (
	aggregateCount aggregateKind = iota
	aggregateSum
	aggregateMin
	aggregateMax
	aggregateSet
	aggregateAll
	aggregateExists
	aggregateExistsOne
)

// accumulator is the running result of one aggregate. It supports retraction, so the cost of a change does not depend
// on its key's row count.
type accumulator struct {
	// count is the number of values. For min and max it counts those equal to extreme; for all, the false values; for
	// exists and exists_one, the true values.
	count   int64
	sum     decimal.Number
	extreme Value
	members map[string]*setMember
	// isStale is set if the result must be recomputed from the rows, as after the retraction of extreme.
	isStale bool
	// errorCount counts the rows whose value caused an error.
	errorCount int64
}

type setMember struct {
	value Value
	count int64
}

// addValue adds (sign 1) or retracts (sign -1) v. It returns an error value or nil.
func (acc *accumulator) addValue(kind aggregateKind, v Value, sign int64) Value {
	if types.IsError(v) {
		return v
	}
	switch kind {
	case aggregateCount:
		acc.count += sign
	case aggregateSum:
		n, ok := AsNumber(v)
		if !ok {
			return newTypeError("a number to sum", v)
		}
		acc.addNumber(n, sign)
	case aggregateMin, aggregateMax:
		return acc.addExtreme(kind == aggregateMin, v, sign)
	case aggregateSet:
		acc.addMember(v, sign)
	case aggregateAll, aggregateExists, aggregateExistsOne:
		isTrue, ok := v.(types.Bool)
		if !ok {
			return newTypeError("true or false", v)
		}
		if bool(isTrue) != (kind == aggregateAll) {
			acc.count += sign
		}
	}
	return nil
}

func (acc *accumulator) addNumber(n decimal.Number, sign int64) {
	if sign < 0 {
		n = n.Neg()
	}
	acc.sum = acc.sum.Add(n)
}

func (acc *accumulator) addExtreme(isMin bool, v Value, sign int64) Value {
	if acc.isStale {
		return nil
	}
	extreme := acc.extreme
	if extreme == nil {
		extreme = v
	}
	result := compareValues(v, extreme)
	switch order, ok := result.(types.Int); {
	case !ok:
		// Whether v is comparable depends on the other rows, so errorCount would not be reliable.
		acc.isStale = true
		return result
	case order == 0:
		acc.extreme = extreme
		acc.count += sign
		acc.isStale = acc.count == 0
	case (order < 0) == isMin:
		acc.extreme, acc.count = v, 1
	}
	return nil
}

// addMember returns the new number of values that are equal to v.
func (acc *accumulator) addMember(v Value, sign int64) int64 {
	name := FormatValue(v)
	if _, isNumber := AsNumber(v); !isNumber {
		name += "\x00" + v.Type().TypeName()
	}
	if acc.members == nil {
		acc.members = map[string]*setMember{}
	}
	m := acc.members[name]
	if m == nil {
		m = &setMember{value: v}
		acc.members[name] = m
	}
	m.count += sign
	if m.count == 0 {
		delete(acc.members, name)
	}
	return m.count
}

func (acc *accumulator) getResult(kind aggregateKind) Value {
	switch kind {
	case aggregateSum:
		return FromNumber(acc.sum)
	case aggregateMin, aggregateMax:
		if acc.extreme == nil {
			return types.NewErr("min() or max() of 0 values: %w", ErrNoRow)
		}
		return acc.extreme
	case aggregateSet:
		items := make([]Value, 0, len(acc.members))
		for _, name := range slices.SortedFunc(maps.Keys(acc.members), acc.compareMembers) {
			items = append(items, acc.members[name].value)
		}
		return newList(items)
	case aggregateAll:
		return types.Bool(acc.count == 0)
	case aggregateExists:
		return types.Bool(acc.count > 0)
	case aggregateExistsOne:
		return types.Bool(acc.count == 1)
	default:
		return types.Int(acc.count)
	}
}

// compareMembers orders numbers first, by value, and other members by text.
func (acc *accumulator) compareMembers(a, b string) int {
	x, isLeftNumber := AsNumber(acc.members[a].value)
	y, isRightNumber := AsNumber(acc.members[b].value)
	switch {
	case isLeftNumber && isRightNumber:
		return x.Cmp(y)
	case isLeftNumber:
		return -1
	case isRightNumber:
		return 1
	}
	return strings.Compare(a, b)
}

func (acc *accumulator) appendEncoded(dst []byte) []byte {
	staleFlag := byte(0)
	if acc.isStale {
		staleFlag = 1
	}
	dst = binary.AppendVarint(binary.AppendVarint(append(dst, staleFlag), acc.count), acc.errorCount)
	dst = appendValue(dst, FromNumber(acc.sum))
	if acc.extreme != nil {
		return appendValue(dst, acc.extreme)
	}
	for _, m := range acc.members {
		dst = binary.AppendVarint(appendValue(dst, m.value), m.count)
	}
	return dst
}

func (acc *accumulator) decode(kind aggregateKind, encoded []byte) error {
	r := varint.NewReader(encoded)
	*acc = accumulator{isStale: r.ReadUint8() == 1, count: r.ReadVarint(), errorCount: r.ReadVarint()}
	acc.sum, _ = AsNumber(decodeValue(r.ReadBytes()))
	for r.HasMore() {
		v := decodeValue(r.ReadBytes())
		if kind == aggregateSet {
			acc.addMember(v, r.ReadVarint())
		} else {
			acc.extreme = v
		}
	}
	return r.Err()
}
