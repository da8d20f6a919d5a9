// Package apierror classifies the errors that a caller causes. The API maps each kind to an HTTP status.
package apierror

import (
	"errors"
	"fmt"
)

// The kinds, for errors.Is.
var (
	ErrInvalid  = errors.New("invalid request")
	ErrNotFound = errors.New("not found")
	ErrConflict = errors.New("conflict")
)

type classifiedError struct {
	error
	kind error
}

func (e classifiedError) Is(target error) bool { return target == e.kind }

func NewInvalid(format string, args ...any) error {
	return classifiedError{fmt.Errorf(format, args...), ErrInvalid}
}

func NewNotFound(format string, args ...any) error {
	return classifiedError{fmt.Errorf(format, args...), ErrNotFound}
}

func NewConflict(format string, args ...any) error {
	return classifiedError{fmt.Errorf(format, args...), ErrConflict}
}
