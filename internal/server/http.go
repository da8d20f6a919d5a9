package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/config"
	"tallygate/internal/console"
	"tallygate/internal/query"
)

// listenHTTP opens the process's HTTP address, and returns the service that serves it.
//
// Workers on one host share a config file, so a process falls back to a free port if console.listen is in use,
// unless it has the console role or an explicit ListenAddress.
func (s *Server) listenHTTP() (service, error) {
	address := cmp.Or(s.ListenAddress, s.Config.Console.Listen)
	listener, err := net.Listen("tcp", address)
	if err != nil && s.ListenAddress == "" && !s.hasRole("console") {
		host, _, _ := net.SplitHostPort(address)
		listener, err = net.Listen("tcp", net.JoinHostPort(host, "0"))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot serve the console (choose another address with --listen or console.listen): %w", err)
	}
	s.Log.Info("serving /healthz, /readyz and /metrics", "address", "http://"+listener.Addr().String())
	mux := api.NewProbeMux(s.metrics, s.checkReadiness)
	if s.hasRole("console") {
		if err := s.mountConsole(mux, listener.Addr()); err != nil {
			return nil, errors.Join(err, listener.Close())
		}
	}
	return func(ctx context.Context) error { return api.Serve(ctx, listener, mux) }, nil
}

// checkReadiness depends only on the gate, because no other role receives producers' traffic.
func (s *Server) checkReadiness() error {
	if s.gateReady != nil && !isClosed(s.gateReady) {
		return errors.New("the gate is starting")
	}
	return nil
}

// mountConsole adds the console role's routes to mux, and its services to s.servicesByRole.
func (s *Server) mountConsole(mux *http.ServeMux, listenAddress net.Addr) error {
	middleware, err := api.NewAuthMiddleware(s.Config.Console, listenAddress)
	if err != nil {
		return err
	}
	store := query.NewStore(s.Config, s.Client, s.Log)
	store.Plans = s.plans
	store.GetConfig = func() *config.Topology {
		if p, _ := s.plans.GetLatest(); p != nil {
			return p.Topology
		}
		return s.localConfig.Load()
	}
	commands := command.NewService(store, s.DataDirectory)
	mux.Handle(api.PathPrefix+"/", api.NewHandler(store, commands, middleware))
	mux.Handle("/", console.NewHandler())

	// CLI commands that use Kafka directly read this setting, to detect that they bypass authentication.
	publishAuthSetting := func(ctx context.Context) error {
		err := commands.SetAuthenticationRequired(ctx, s.Config.Console.HasAccounts())
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot record in Kafka whether the console has users or tokens", "error", err)
		}
		return nil
	}
	s.servicesByRole["console"] = []service{store.RefreshPeriodically, publishAuthSetting}
	return nil
}
