//go:build real

package deploy_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"tallygate/test/servers"
)

type alertRule struct {
	Alert, Expr string
	Annotations struct{ Summary string }
}

func readAlertRules(t *testing.T) []alertRule {
	var file struct{ Groups []struct{ Rules []alertRule } }
	require.NoError(t, yaml.Unmarshal([]byte(readRepositoryFile(t, "deploy/prometheus/alerts.yml")), &file))
	require.Len(t, file.Groups, 1)
	return file.Groups[0].Rules
}

func TestEveryAlertIsTestedAndDocumented(t *testing.T) {
	t.Parallel()
	directory := servers.ResolveRepositoryPath(t, "deploy/prometheus")
	runCommand(t, servers.NewCommand(t, "promtool", "check", "config", directory+"/prometheus.yml"))
	runCommand(t, servers.NewCommand(t, "promtool", "test", "rules", directory+"/alerts_test.yml"))
	var alerts []string
	for _, rule := range readAlertRules(t) {
		alerts = append(alerts, rule.Alert)
		require.Contains(t, readRepositoryFile(t, "deploy/prometheus/alerts_test.yml"), rule.Alert)
	}
	guide := readRepositoryFile(t, "docs/guides/monitoring.md")
	require.Equal(t, alerts, regexp.MustCompile(`Tallygate[A-Z]\w+`).FindAllString(guide, -1))
}

var (
	// selectorPattern treats `up` and any name with an underscore as a metric. The queries use no function with such a name.
	selectorPattern      = regexp.MustCompile(`\b(?:up|[a-z]+_\w+)\b(?:\{[^}]*\})?`)
	groupingPattern      = regexp.MustCompile(`by \(([^)]*)\)`)
	labelTemplatePattern = regexp.MustCompile(`\{\{ ?(?:\$labels\.)?(\w+) ?\}\}`)
)

// checkMonitoring scrapes targets, which must be healthy, with Prometheus. Every series and label that the alert rules
// and the dashboard refer to must exist, every panel must have data, and no alert expression may match.
func checkMonitoring(t *testing.T, targets []string) {
	address := servers.ReserveAddress(t)
	config := "scrape_configs: [{job_name: tallygate, scrape_interval: 1s, static_configs: [{targets: [" +
		strings.Join(targets, ", ") + "]}]}]"
	prometheus := servers.StartProcess(t, "prometheus", servers.NewCommand(t, "prometheus", "--web.listen-address", address,
		"--config.file", servers.WriteFile(t, "prometheus.yml", config), "--storage.tsdb.path", t.TempDir()))
	prometheus.WaitForLog(t, "Server is ready")
	type series struct{ Metric map[string]string }
	runQuery := func(expr string) []series {
		response, err := http.Get("http://" + address + "/api/v1/query?query=" + url.QueryEscape(expr))
		require.NoError(t, err)
		defer response.Body.Close()
		var body struct {
			Error string
			Data  struct{ Result []series }
		}
		require.NoError(t, json.NewDecoder(response.Body).Decode(&body))
		require.Empty(t, body.Error, expr)
		return body.Data.Result
	}
	waitForSeries := func(expr string, labels []string) {
		prometheus.WaitUntil(t, fmt.Sprintf("%s with the labels %v", expr, labels), func() bool {
			return slices.ContainsFunc(runQuery(expr), func(s series) bool {
				return !slices.ContainsFunc(labels, func(label string) bool { return s.Metric[label] == "" })
			})
		})
	}
	checkSelectors := func(expr, text string) (labels []string) {
		groupings := groupingPattern.FindAllStringSubmatch(expr, -1)
		for _, match := range append(groupings, labelTemplatePattern.FindAllStringSubmatch(text, -1)...) {
			labels = append(labels, strings.Split(match[1], ", ")...)
		}
		selectors := selectorPattern.FindAllString(expr, -1)
		require.NotEmpty(t, selectors, expr)
		for _, s := range selectors {
			waitForSeries(s, labels)
		}
		return labels
	}

	var dashboard struct {
		Panels []struct {
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	require.NoError(t, json.Unmarshal([]byte(readRepositoryFile(t, "deploy/grafana/tallygate.json")), &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			expr := strings.ReplaceAll(target.Expr, "$__rate_interval", "1m")
			waitForSeries(expr, checkSelectors(expr, target.LegendFormat))
		}
	}
	for _, rule := range readAlertRules(t) {
		checkSelectors(rule.Expr, rule.Annotations.Summary)
		require.Empty(t, runQuery(rule.Expr), rule.Alert)
	}
}
