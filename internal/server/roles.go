package server

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"tallygate/ingest"
	"tallygate/ingest/connectors"
	"tallygate/internal/config"
	"tallygate/internal/controller"
	"tallygate/internal/database"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/proxy"
	"tallygate/stages"
	"tallygate/stages/alert"
	"tallygate/stages/alert/monitor"
	"tallygate/stages/filter"
	"tallygate/stages/mapper"
	"tallygate/stages/match"
	"tallygate/stages/registry"
)

var stageNamesByRole = map[string][]string{
	"filter": {filter.Name, filter.BackfillName},
	"map":    {mapper.StageName, mapper.RereadStageName},
	"match":  {match.StageName},
	"alert":  {alert.RouteName, alert.GroupName, alert.DeliveryName},
}

// ListStageNames returns the stages that a plan can have, in data-flow order.
func ListStageNames() (names []string) {
	for _, role := range Roles {
		names = append(names, stageNamesByRole[role]...)
	}
	return names
}

// newServices returns the services of role, or a configuration error. mountConsole adds the console role's.
func (s *Server) newServices(role string) (services []service, err error) {
	switch role {
	case "proxy":
		services, err = s.newGateServices()
	case "ingest":
		ingestRole := ingest.NewRole(s.Client, connectors.Get, s.Log, s.metrics)
		services = []service{func(ctx context.Context) error { return s.runIngest(ctx, ingestRole) }}
	case "match":
		services = []service{s.runController}
	case "alert":
		services, err = s.newAlertServices()
	}
	for _, stageName := range stageNamesByRole[role] {
		services = append(services, s.newStageService(role, stageName))
	}
	return services, err
}

func (s *Server) runController(ctx context.Context) error {
	if _, _, err := s.waitForPlan(ctx); err != nil {
		return err
	}
	return controller.Run(ctx, s.Client, s.plans, s.Log)
}

// newStageService returns a service that runs the named stage whenever the latest plan has it.
func (s *Server) newStageService(role, stageName string) service {
	var lastPlan *plan.Plan
	var stage *stages.Stage
	getStage := func(ctx context.Context) (*stages.Stage, <-chan struct{}, error) {
		if err := s.plans.Refresh(ctx); err != nil {
			return nil, nil, err
		}
		p, planChanged, err := s.waitForPlan(ctx)
		if err != nil || p == lastPlan {
			return stage, planChanged, err
		}
		lastPlan = p
		switch {
		case stageName == filter.Name:
			stage = filter.NewLiveStage(p, s.Client, s.Log)
		case role != "alert":
			stage = stages.FindByName(registry.ListStages(p, s.databases.getClient(p, s.Client), s.Log), stageName)
		case stage == nil || s.canAdoptAlertPlan(p):
			stage = stages.FindByName(alert.NewStages(p, s.keylessCounter, s.Log), stageName)
		}
		return stage, planChanged, nil
	}
	return func(ctx context.Context) error {
		for {
			current, planChanged, err := getStage(ctx)
			if err == nil && current == nil {
				err = waitForClose(ctx, planChanged)
			} else if err == nil {
				err = s.runner.Run(ctx, getStage)
			}
			if err != nil || ctx.Err() != nil {
				return err
			}
		}
	}
}

// runIngest reloads role with each new plan. It restarts role only if the layout of the changes topic changes.
func (s *Server) runIngest(ctx context.Context, role *ingest.Role) error {
	for ctx.Err() == nil {
		p, planChanged, err := s.waitForPlan(ctx)
		if err != nil {
			return err
		}
		role.Reload(p)
		catalog := p.Topics
		runCtx, cancel := context.WithCancel(ctx)
		group, runCtx := errgroup.WithContext(runCtx)
		group.Go(func() error { return role.Run(runCtx, catalog) })
		for err == nil && p.Topics.Changes == catalog.Changes {
			role.Reload(p)
			if err = waitForClose(runCtx, planChanged); err == nil {
				p, planChanged, err = s.waitForPlan(runCtx)
			}
		}
		hasRoleEnded := runCtx.Err() != nil
		cancel()
		if roleErr := group.Wait(); hasRoleEnded {
			return roleErr
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// databaseClientCache has the database client of the latest plan, which the map role's stages share.
type databaseClientCache struct {
	mu     sync.Mutex
	plan   *plan.Plan
	client *database.Client
}

func (c *databaseClientCache) getClient(p *plan.Plan, kafkaClient *topics.Client) *database.Client {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.plan != p {
		if c.client != nil {
			c.client.Close()
		}
		c.plan, c.client = p, connectors.NewDatabaseClient(p.Topology, kafkaClient)
	}
	return c.client
}

// newAlertServices returns the alert role's services other than its stages.
func (s *Server) newAlertServices() ([]service, error) {
	alertMonitor := monitor.New(s.Client, s.Log, s.metrics)
	s.keylessCounter = alert.NewKeylessCounter(s.Client)
	return []service{
		func(ctx context.Context) error { return s.runMonitor(ctx, alertMonitor) },
		func(ctx context.Context) error { // Preload the counter, so that its first scan delays no notification.
			_, _ = s.keylessCounter.CountDeadLetters(ctx, "") // Each notification retries, and logs the error.
			return nil
		},
	}, checkAlertSecrets(s.Config)
}

// runMonitor restarts alertMonitor whenever the plan changes.
func (s *Server) runMonitor(ctx context.Context, alertMonitor *monitor.Monitor) error {
	var activePlan *plan.Plan
	for ctx.Err() == nil {
		p, planChanged, err := s.waitForPlan(ctx)
		if err != nil {
			return err
		}
		if activePlan == nil || s.canAdoptAlertPlan(p) {
			activePlan = p
		}
		heartbeat, err := monitor.NewHeartbeat(activePlan.Topology, s.listRequiredGroups(activePlan))
		if err != nil {
			return err
		}
		planCtx, cancel := stages.WithCancelOnClose(ctx, planChanged)
		err = alertMonitor.Run(planCtx, activePlan, heartbeat)
		wasCanceled := planCtx.Err() != nil
		cancel()
		if !wasCanceled {
			return err
		}
	}
	return nil
}

// listRequiredGroups returns the consumer groups that must be healthy for a heartbeat to be sent.
func (s *Server) listRequiredGroups(p *plan.Plan) (groups []monitor.ConsumerGroup) {
	if len(p.Topology.Databases) > 0 {
		groups = append(groups, monitor.ConsumerGroup{Name: p.Topics.Prefix + "ingest"})
	}
	requiredStages := registry.ListStages(p, nil, s.Log)
	if len(p.Topology.Rules) == 0 { // A gate-only deployment needs only the alert stages.
		requiredStages = alert.NewStages(p, nil, s.Log)
	}
	for _, stage := range requiredStages {
		if stage.OffsetRanges == nil {
			groups = append(groups, monitor.ConsumerGroup{Name: stage.GetGroupID(p.Topics), Topics: stage.ListInputTopics()})
		}
	}
	return groups
}

// canAdoptAlertPlan logs an error and returns false if this process lacks a secret of p. The alert role then keeps its
// previous plan, so that notifications are still sent.
func (s *Server) canAdoptAlertPlan(p *plan.Plan) bool {
	err := checkAlertSecrets(p.Topology)
	if err != nil {
		s.Log.Error("the alert role keeps its previous receivers, because this process lacks a secret",
			"version", p.Version, "error", err)
	}
	return err == nil
}

// checkAlertSecrets fails if this process lacks a secret for the receivers or the heartbeat of topology.
func checkAlertSecrets(topology *config.Topology) error {
	_, err := alert.NewSenders(topology)
	if err == nil {
		_, err = monitor.NewHeartbeat(topology, nil)
	}
	return err
}

const gateRulesRetryInterval = 2 * time.Second

func (s *Server) newGateServices() ([]service, error) {
	if s.Config.Gate == nil && len(s.roles) > 1 {
		return nil, nil
	}
	gate, err := proxy.New(s.Config, s.Client, s.Log, s.metrics)
	if err != nil {
		return nil, err
	}
	s.gateReady = gate.Ready()
	current := s.Config
	reloadRules := func() error {
		latest, err := s.getGateConfig()
		if err == nil && latest != current {
			current = latest
			if err := gate.Reload(latest); err != nil {
				s.Log.Error(configRejectedMessage, "error", err)
			}
		}
		return err
	}
	rulesLoaded := make(chan struct{})
	watchRules := func(ctx context.Context) error {
		if err := s.loadGateRules(ctx, reloadRules); err != nil {
			return err
		}
		close(rulesLoaded)
		for {
			planChanged := s.plans.WatchChanges()
			_ = reloadRules() // pollPlans reports an unreadable plan.
			if err := waitForClose(ctx, planChanged); err != nil {
				return err
			}
		}
	}
	// No port opens before the published rules are loaded: with the file's rules, a topic that was gated
	// through apply would pass unchecked.
	runGate := func(ctx context.Context) error {
		if err := waitForClose(ctx, rulesLoaded); err != nil {
			return err
		}
		return gate.Run(ctx)
	}
	return []service{runGate, watchRules}, nil
}

// loadGateRules reads the plans topic and calls reloadRules, retrying until both succeed or ctx ends.
func (s *Server) loadGateRules(ctx context.Context, reloadRules func() error) error {
	for {
		err := s.plans.Refresh(ctx)
		if err == nil {
			err = reloadRules()
		}
		if err == nil || ctx.Err() != nil {
			return err
		}
		s.Log.Error("the gate is not ready: it cannot read the published rules",
			"topic", s.Client.Topics.Plans.Name, "error", err)
		if err := retry.Sleep(ctx, gateRulesRetryInterval); err != nil {
			return err
		}
	}
}

// getGateConfig returns the local config until a version has been published with apply, and then the latest version.
func (s *Server) getGateConfig() (*config.Topology, error) {
	if !s.plans.HasManualVersion() {
		return s.localConfig.Load(), nil
	}
	p, err := s.plans.GetLatest()
	if err != nil {
		return nil, err
	}
	return p.Topology, nil
}
