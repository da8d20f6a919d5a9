package server

import (
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"

	"tallygate/internal/config"
	"tallygate/internal/plan"
)

func TestPublishAtStartup(t *testing.T) {
	// version is a published config. Configs differ only in their grace period.
	type version struct{ grace, origin string }
	const localGrace = "1s"
	for name, test := range map[string]struct {
		roles             []string
		history           []version
		expectedToPublish bool
	}{
		"first worker":                {[]string{"match"}, nil, true},
		"first gate and console":      {[]string{"proxy", "console"}, nil, false},
		"all roles, edited file":      {Roles, []version{{"2s", plan.OriginRun}}, true},
		"one role, edited file":       {[]string{"match"}, []version{{"2s", plan.OriginRun}}, false},
		"latest version is by apply":  {Roles, []version{{"2s", plan.OriginApply}}, false},
		"file is the latest version":  {Roles, []version{{localGrace, plan.OriginRun}}, false},
		"file is an obsolete version": {Roles, []version{{localGrace, plan.OriginRun}, {"2s", plan.OriginRun}}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
			require.NoError(t, err)
			defer cluster.Close()
			parseConfig := func(grace string) *config.Topology {
				topology, err := config.Parse("topology.yaml", fmt.Appendf(nil, `
kafka: {brokers: [%q]}
sources: {pay: {topic: pay}, ledger: {topic: ledger}}
rules: {booked: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: %s}}`, cluster.ListenAddrs()[0], grace))
				require.NoError(t, err)
				return topology
			}
			s := &Server{Config: parseConfig(localGrace), Log: slog.New(slog.DiscardHandler), roles: test.roles}
			s.Client, err = plan.NewClient(s.Config, s.Log)
			require.NoError(t, err)
			defer s.Client.Close()
			s.plans = plan.NewLog(s.Client, s.Config)
			for i, v := range test.history {
				_, err := s.plans.PublishTopology(t.Context(), i, parseConfig(v.grace), plan.RebuildRequest{}, "ada", v.origin)
				require.NoError(t, err)
			}

			require.NoError(t, s.publishAtStartup(t.Context()))
			require.Equal(t, test.expectedToPublish, len(s.plans.ListVersions()) > len(test.history))
		})
	}
}
