package receiver

import (
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/cespare/xxhash/v2"
)

// PagerDuty and Alertmanager are stateful: a Subject fires until its last alert closes. Both forward text to chat
// services, so mentions are escaped here too.

const (
	maxSummaryBytes     = 1024
	maxDescriptionBytes = 4000
	// RefreshInterval is the period at which a firing alert is resent to Alertmanager, where it expires after alertTTL.
	RefreshInterval = time.Minute
	alertTTL        = 15 * time.Minute
	// MinFiringDuration exceeds Alertmanager's default group_wait, within which a resolved alert is never notified.
	MinFiringDuration = time.Minute
	// maxClockSkew backdates a resolution. Alertmanager keeps its stored endsAt if the new one is in its future.
	maxClockSkew = 10 * time.Second
)

type pagerDuty struct{ routingKey, severity string }

func (p pagerDuty) buildRequest(m *Message, _ time.Time) request {
	body := jsonObject{
		"routing_key": p.routingKey, "event_action": "resolve",
		"dedup_key": fmt.Sprintf("tallygate-%016x", xxhash.Sum64(encodeJSON(m.Subject))),
	}
	if IsClosingType(m.Type) {
		// A partial resolution is skipped, because sending it as a trigger could page again.
		return request{body: encodeJSON(body), skip: !m.resolvesSubject()}
	}
	body["event_action"], body["payload"] = "trigger", jsonObject{
		"summary": TruncateLine(escapeMentions(m.Summary), maxSummaryBytes), "source": "tallygate", "class": m.Kind,
		"severity": p.severity, "timestamp": m.Time, "group": m.Team, "custom_details": buildDetails(m),
	}
	if m.Link != "" {
		body["links"] = []jsonObject{{"href": m.Link, "text": "Tallygate"}}
	}
	return request{body: encodeJSON(body)}
}

func (pagerDuty) checkResponse(status int, _ []byte) error {
	if status/100 == 2 && status != http.StatusAccepted {
		return fmt.Errorf("HTTP %d; expected 202 from PagerDuty", status)
	}
	return checkStatus(status)
}

type alertmanager struct{}

func (alertmanager) buildRequest(m *Message, now time.Time) request {
	labels := map[string]string{
		"alertname": "tallygate_" + m.Kind, "team": m.Team, "rule": m.Rule, "topic": m.Topic, "field": m.Field,
		"source": m.Source, "failed_receiver": m.FailedReceiver,
	}
	maps.DeleteFunc(labels, func(_, value string) bool { return value == "" })
	startsAt, endsAt := now.UTC(), now.Add(alertTTL).UTC()
	if m.resolvesSubject() {
		startsAt = startsAt.Add(-maxClockSkew)
		endsAt = startsAt
	}
	annotations := buildDetails(m)
	annotations["summary"] = escapeMentions(m.Summary)
	return request{path: "/api/v2/alerts", body: encodeJSON([]jsonObject{{
		"labels": labels, "annotations": annotations, "startsAt": startsAt, "endsAt": endsAt, "generatorURL": m.Link,
	}})}
}

func (alertmanager) checkResponse(status int, _ []byte) error { return checkStatus(status) }

func buildDetails(m *Message) map[string]string {
	return map[string]string{
		"notice": m.ID, "type": m.Type, "description": m.formatText(escapeMentions, maxDescriptionBytes),
		"count": fmt.Sprint(m.Count), "total": m.TotalAmount.String(), "open": fmt.Sprint(m.OpenCount),
	}
}
