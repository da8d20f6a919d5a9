// Package servers runs real Kafka, MySQL and Tallygate processes on loopback
// for the end-to-end tests, the benchmarks and `make dev`.
//
// Servers are downloaded once, into the user's cache directory. Every process that a function starts is stopped when
// its T ends, or when the calling process exits.
package servers

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
)

// T is the part of testing.TB that this package needs. Outside a test, Main
// provides one.
type T interface {
	require.TestingT
	Helper()
	Logf(format string, args ...any)
	Failed() bool
	Cleanup(func())
	TempDir() string
}

// Main calls run, runs the cleanups and exits with run's result. It is for programs, and for a TestMain whose tests
// share a server. The cleanups also run on a failure, SIGINT or SIGTERM.
func Main(run func(t T) int) {
	s := &scope{}
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-interrupted
		s.exit(interruptedExitCode)
	}()
	s.exit(run(s))
}

// RunInScope calls run with a T whose cleanups run when run returns.
func RunInScope(parent T, run func(t T)) {
	s := &scope{parent: parent}
	parent.Cleanup(s.runCleanups)
	run(s)
	s.runCleanups()
}

const interruptedExitCode = 130

// scope implements T outside a test, or for a part of one.
type scope struct {
	parent   T // nil in Main
	failed   atomic.Bool
	exiting  sync.Mutex
	mu       sync.Mutex
	cleanups []func()
}

func (s *scope) Helper()      {}
func (s *scope) Failed() bool { return s.failed.Load() }

func (s *scope) Logf(format string, args ...any) {
	if s.parent != nil {
		s.parent.Logf(format, args...)
		return
	}
	fmt.Fprintf(os.Stderr, format+"\n", args...)
}

func (s *scope) Errorf(format string, args ...any) {
	s.failed.Store(true)
	if s.parent != nil {
		s.parent.Errorf(format, args...)
		return
	}
	s.Logf(format, args...)
}

func (s *scope) FailNow() {
	if s.parent != nil {
		s.parent.FailNow()
	}
	s.exit(1)
}

func (s *scope) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}

func (s *scope) TempDir() string {
	dir, err := os.MkdirTemp("", "tallygate-")
	require.NoError(s, err)
	s.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (s *scope) runCleanups() {
	s.mu.Lock()
	cleanups := s.cleanups
	s.cleanups = nil
	s.mu.Unlock()
	for _, f := range slices.Backward(cleanups) {
		f()
	}
}

func (s *scope) exit(code int) {
	s.exiting.Lock() // Never unlocked, so that a second caller cannot exit during the cleanups.
	if code != 0 && code != interruptedExitCode {
		s.failed.Store(true)
	}
	s.runCleanups()
	if code == 0 && s.Failed() {
		code = 1
	}
	os.Exit(code)
}

// DefaultTimeout limits every wait. It is long so that it never expires merely because the machine is overloaded.
const DefaultTimeout = 2 * time.Minute

// WaitUntil polls condition on the calling goroutine until it is true, and fails t after DefaultTimeout.
// description completes the message "timed out waiting for".
func WaitUntil(t T, description string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(DefaultTimeout)
	for interval := 10 * time.Millisecond; !condition(); interval = min(2*interval, 200*time.Millisecond) {
		if time.Now().After(deadline) {
			require.FailNow(t, "timed out waiting for "+description)
		}
		time.Sleep(interval)
	}
}
