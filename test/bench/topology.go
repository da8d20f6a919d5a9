package main

import (
	"fmt"
	"strings"
	"time"

	"tallygate/test/servers"
)

func formatDeploymentYAML(t servers.T, kafka *servers.Kafka, prefix string) string {
	return fmt.Sprintf("kafka: {brokers: [%s], prefix: %s}\nconsole: {listen: %q}\n", kafka.GetBootstrapServers(), prefix,
		servers.ReserveAddress(t))
}

// listSources returns the source names of every rule.
func (w workload) listSources() (names []string) {
	for rule := range 1 + w.extraRuleCount {
		for _, table := range w.tables {
			names = append(names, fmt.Sprint(table.name, rule))
		}
	}
	return names
}

// getSourceIndex returns the index of a change's table in listSources.
func (w workload) getSourceIndex(c *change) int { return c.ruleIndex*len(w.tables) + c.tableIndex }

// formatRulesYAML returns a topology's sources and rules.
func (w workload) formatRulesYAML(grace time.Duration, formatSource func(source string) string) string {
	var yaml strings.Builder
	yaml.WriteString("sources:\n")
	for _, source := range w.listSources() {
		fmt.Fprintf(&yaml, "  %s: %s\n", source, formatSource(source))
	}
	yaml.WriteString("rules:\n")
	for rule := range 1 + w.extraRuleCount {
		fmt.Fprintf(&yaml, "  settled%d:\n    grace: %s\n    sides:\n", rule, grace)
		check := ""
		for i, table := range w.tables {
			amount, filter := "row.fen / 100", ""
			if table.isInYuan {
				amount = "row.yuan"
			}
			if table.status != "" {
				filter = fmt.Sprintf(`, filter: "row.status == '%s'"`, table.status)
			}
			fmt.Fprintf(&yaml, "      %s: {source: %[1]s%d, key: row.order_no, map: {amount: %s}%s}\n", table.name,
				rule, amount, filter)
			switch {
			case i == len(w.tables)-1:
				check += " == "
			case table.isSubtracted:
				check += " - "
			case i > 0:
				check += " + "
			}
			check += "sum(" + table.name + ".amount)"
		}
		fmt.Fprintf(&yaml, "    check: %s\n", check)
	}
	return yaml.String()
}
