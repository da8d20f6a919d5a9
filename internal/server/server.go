// Package server starts and supervises the roles of a process.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"golang.org/x/sync/errgroup"

	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/alert"
	"tallygate/state"
)

// Roles lists the components that a process can run, in data-flow order.
var Roles = []string{"proxy", "ingest", "filter", "map", "match", "alert", "console"}

const restartDelay = 10 * time.Second

// Server is one process. Set its exported fields, then call Run once.
type Server struct {
	// Config is the local config file at startup. The roles run the published plan, which can differ.
	Config        *config.Topology
	Client        *topics.Client
	Log           *slog.Logger
	DataDirectory string
	// StateMemoryBytes is state.Options.MemoryBytes for each stateful stage.
	StateMemoryBytes int
	// ListenAddress, if set, overrides console.listen.
	ListenAddress string

	roles          []string
	servicesByRole map[string][]service
	metrics        *prometheus.Registry
	runner         *stages.Runner
	plans          *plan.Log
	databases      databaseClientCache
	keylessCounter *alert.KeylessCounter
	// localConfig is the latest valid content of the config file.
	localConfig atomic.Pointer[config.Topology]
	// startupPublishDone is closed when publishAtStartup has succeeded.
	startupPublishDone chan struct{}
	// gateReady is closed when the gate accepts connections. It is nil if the process has no gate.
	gateReady <-chan struct{}
}

// service is one goroutine of a role. It runs until its context ends, and may be restarted after an error.
type service func(context.Context) error

// Run runs roles, or all roles if that is empty, until ctx ends or a role fails.
func (s *Server) Run(ctx context.Context, roles []string) (err error) {
	s.roles = Roles
	if len(roles) > 0 {
		s.roles = slices.Compact(slices.Sorted(slices.Values(roles)))
	}
	if os.Getenv("GOGC") == "" && (s.hasRole("map") || s.hasRole("match")) {
		tuneGCPercent(struct{}{})
	}
	s.metrics = prometheus.NewRegistry()
	s.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	s.runner = stages.NewRunner(s.Client, s.DataDirectory, s.StateMemoryBytes, s.Log, s.metrics)
	s.plans = plan.NewLog(s.Client, s.Config)
	s.localConfig.Store(s.Config)
	s.startupPublishDone = make(chan struct{})
	s.servicesByRole = map[string][]service{"topology": {s.pollPlans, s.newConfigWatcher()}}
	for _, role := range s.roles {
		if s.servicesByRole[role], err = s.newServices(role); err != nil {
			return fmt.Errorf("%s: %w", role, err)
		}
	}
	serveHTTP, err := s.listenHTTP()
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serveHTTP(ctx) })
	for role, services := range s.servicesByRole {
		for _, run := range services {
			group.Go(func() error { return s.superviseService(ctx, role, run) })
		}
	}
	s.Log.Info("running", "roles", s.roles)
	return group.Wait()
}

func (s *Server) hasRole(role string) bool { return slices.Contains(s.roles, role) }
func (s *Server) hasAllRoles() bool        { return len(s.roles) == len(Roles) }

// superviseService returns the error of run, which ends the process. If the process has a gate, on which producers
// depend, it restarts the services of other roles instead.
func (s *Server) superviseService(ctx context.Context, role string, run service) error {
	for {
		err := run(ctx)
		if err == nil || ctx.Err() != nil {
			return nil
		}
		if role == "proxy" || s.gateReady == nil {
			return fmt.Errorf("%s: %w", role, err)
		}
		s.Log.Error("a role failed and will be restarted; the gate keeps running", "role", role, "error", err)
		if retry.Sleep(ctx, restartDelay) != nil {
			return nil
		}
	}
}

func waitForClose(ctx context.Context, signal <-chan struct{}) error {
	select {
	case <-signal:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

var statefulRoles = []string{"map", "match", "alert"}

// LockDataDirectory locks directory for roles, or for all roles if that is empty, so that a second process exits
// before it publishes its config or joins a consumer group. It ignores I/O errors, which must not prevent a gate from
// starting; the stages report them.
func LockDataDirectory(directory string, roles []string) (unlock func(), err error) {
	var locks []io.Closer
	unlock = func() {
		for _, lock := range locks {
			_ = lock.Close()
		}
	}
	for _, role := range statefulRoles {
		if len(roles) > 0 && !slices.Contains(roles, role) || os.MkdirAll(directory, 0o700) != nil {
			continue
		}
		lock, err := state.LockFile(filepath.Join(directory, role+".lock"))
		if errors.Is(err, state.ErrLocked) {
			unlock()
			return nil, fmt.Errorf("another process runs %s with the state directory %s: "+
				"stop it, or choose another directory with --data", role, directory)
		}
		if err == nil {
			locks = append(locks, lock)
		}
	}
	return unlock, nil
}

const minHeadroomBytes = 16 << 20

// tuneGCPercent sets the garbage collector's next heap goal, and schedules itself to run after the next collection.
//
// Most of a stateful process's heap is Pebble's buffers, which have no pointers and cost nothing to mark, so GOGC=100
// would waste memory. The headroom therefore grows only with the scannable part of the heap.
func tuneGCPercent(struct{}) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"}}
	metrics.Read(samples)
	liveBytes, scannableBytes := samples[0].Value.Uint64(), samples[1].Value.Uint64()
	headroomBytes := minHeadroomBytes + min(scannableBytes, minHeadroomBytes+scannableBytes/5)
	debug.SetGCPercent(int(min(1+100*headroomBytes/(liveBytes+1), 100)))
	runtime.AddCleanup(new(*int), tuneGCPercent, struct{}{})
}
