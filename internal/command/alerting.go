package command

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/query"
	"tallygate/internal/suggest"
	"tallygate/stages/alert"
	"tallygate/stages/alert/receiver"
)

// SilenceRequest creates a silence. Exactly one of Duration, such as 2h, and EndTime is required.
type SilenceRequest struct {
	AuditInfo
	Matchers map[string]string `json:"matchers"`
	Duration string            `json:"for,omitempty"`
	EndTime  time.Time         `json:"until,omitzero"`
}

// AddSilence creates a silence that starts now. For a member of a single team, the team matcher defaults to that team.
func (s *Service) AddSilence(ctx context.Context, request SilenceRequest) (event.Silence, error) {
	silence := event.Silence{
		ID: generateID(), Matchers: request.Matchers, Actor: request.Actor, Reason: request.Reason,
		CreatedAt: time.Now().UTC(), EndsAt: request.EndTime.UTC(),
	}
	if (request.Duration == "") == request.EndTime.IsZero() {
		return silence, apierror.NewInvalid("a silence requires exactly one of for and until")
	}
	if request.Duration != "" {
		var duration config.Duration
		if err := duration.UnmarshalText([]byte(request.Duration)); err != nil {
			return silence, apierror.NewInvalid("for: %w", err)
		}
		silence.EndsAt = silence.CreatedAt.Add(duration.Duration)
	}
	if !silence.EndsAt.After(silence.CreatedAt) {
		return silence, apierror.NewInvalid(
			"the silence would end at %s, which is not in the future", silence.EndsAt.Format(time.RFC3339))
	}
	principal, matchers := auth.FromContext(ctx), silence.Matchers
	if principal.Role == auth.Member && len(principal.Teams) == 1 && len(matchers) > 0 && matchers["team"] == "" {
		matchers["team"] = principal.Teams[0]
	}
	ownershipErr := principal.RequireOwnership(matchers["team"], "a silence with these matchers")
	if err := cmp.Or(ownershipErr, validateMatchers(s.store.GetConfig(), matchers), request.validate()); err != nil {
		return silence, err
	}
	err := s.produceSilence(ctx, &silence)
	return silence, err
}

func validateMatchers(topology *config.Topology, matchers map[string]string) error {
	if len(matchers) == 0 {
		return apierror.NewInvalid("a silence requires a matcher, such as rule=NAME; receiver=* matches everything")
	}
	for label, pattern := range matchers {
		if !slices.Contains(event.SilenceLabels, label) {
			return apierror.NewInvalid(
				"unknown matcher label %q; expected one of %s", label, strings.Join(event.SilenceLabels, ", "))
		}
		if err := requireText("the value of "+label, pattern, maxNameBytes); err != nil {
			return err
		}
	}
	if cause := query.ExplainUnmatchable(topology, matchers); cause != "" {
		return apierror.NewInvalid("the silence would match nothing: %s", cause)
	}
	return nil
}

type EndSilenceRequest struct {
	Actor string `json:"by"`
}

// EndSilence expires the silence with id now, and returns it with what it has suppressed.
func (s *Service) EndSilence(ctx context.Context, id string, request EndSilenceRequest) (query.SilenceStatus, error) {
	silence, err := s.store.GetSilence(ctx, id)
	ownershipErr := auth.FromContext(ctx).RequireOwnership(silence.Matchers["team"], "silence "+id)
	if err := cmp.Or(err, ownershipErr, requireText("by", request.Actor, maxNameBytes)); err != nil {
		return silence, err
	}
	if !silence.EndsAt.After(time.Now()) {
		return silence, apierror.NewConflict("silence %s already ended at %s", id, silence.EndsAt.Format(time.RFC3339))
	}
	silence.EndsAt, silence.EndedBy, silence.UnmatchableCause = time.Now().UTC(), request.Actor, ""
	return silence, s.produceSilence(ctx, &silence.Silence)
}

// produceSilence stores silence, and also writes it directly to the group stage's input. It thereby precedes every
// case that opens later, even while the route stage is down or lagging.
func (s *Service) produceSilence(ctx context.Context, silence *event.Silence) error {
	if err := s.client.EnsureTopics(ctx, s.client.Topics.Notifications); err != nil {
		return err
	}
	if err := s.produceRecords(ctx, s.client.Topics.Silences, newRecord(silence.ID, silence)); err != nil {
		return err
	}
	outbox := kafka.Outbox{}
	alert.BroadcastSilence(outbox, s.client.Topics, silence)
	return s.client.Produce(ctx, outbox)
}

type ResetRequest struct {
	AuditInfo
	// TripID is an optional precondition: the ID of the breaker's current trip.
	TripID string `json:"trip,omitempty"`
}

// ResetBreaker arms the tripped breaker of rule.
func (s *Service) ResetBreaker(ctx context.Context, rule string, request ResetRequest) (event.Breaker, error) {
	breaker, err := s.store.GetBreakerRecord(ctx, rule)
	ownershipErr := auth.FromContext(ctx).RequireOwnership(breaker.Team, "the breaker of "+rule)
	switch err := cmp.Or(err, ownershipErr, request.validate()); {
	case err != nil:
		return breaker, err
	case breaker.State != event.BreakerTripped:
		return breaker, apierror.NewConflict("the breaker of %s has not tripped", rule)
	case request.TripID != "" && request.TripID != breaker.TripID:
		return breaker, apierror.NewConflict(
			"the breaker of %s has a newer trip than %s: trip %s at %s (%s); nothing was changed",
			rule, request.TripID, breaker.TripID, breaker.Time.UTC().Format(time.RFC3339), breaker.Reason)
	}
	breaker.State, breaker.Time = event.BreakerArmed, time.Now().UTC()
	breaker.Actor, breaker.Reason = request.Actor, request.Reason
	err = s.produceRecords(ctx, s.client.Topics.Breakers, newRecord(rule, &breaker))
	return breaker, err
}

type ReceiverTestRequest struct {
	// Preview renders the notification without sending it.
	Preview bool `json:"preview,omitempty"`
}

type ReceiverTestResult struct {
	Receiver string `json:"receiver"`
	// Body is the request body, with a placeholder for each secret.
	Body      string `json:"body"`
	Delivered bool   `json:"delivered"`
	Failure   string `json:"failure,omitempty"`
}

// TestReceiver sends a test notification from this process to the receiver with name.
func (s *Service) TestReceiver(ctx context.Context, name string, request ReceiverTestRequest) (ReceiverTestResult, error) {
	result := ReceiverTestResult{Receiver: name}
	topology, principal := s.store.GetConfig(), auth.FromContext(ctx)
	receiverConfig := config.Find(topology.Receivers, name)
	if receiverConfig == nil {
		return result, apierror.NewNotFound(
			"there is no receiver named %q%s", name, suggest.FormatHint(name, config.ListNames(topology.Receivers)))
	}
	usesReceiver := func(team string) bool { return slices.Contains(topology.ListReceivers(team), name) }
	if principal.Role != auth.Admin && !slices.ContainsFunc(principal.Teams, usesReceiver) {
		return result, auth.NewForbiddenError("receiver %s serves no team that %s is a member of", name, principal.Name)
	}
	message := &receiver.Message{
		ID: generateID(), Type: receiver.Test, Time: time.Now().UTC(), Kind: receiver.Test,
		Summary: "This is a test of receiver " + name + ", from Tallygate. Nothing is wrong.",
		Link:    topology.Console.BuildLink("/"),
	}
	result.Body = receiver.RenderPreview(receiverConfig, message)
	if request.Preview {
		return result, nil
	}
	sender, err := receiver.New(receiverConfig)
	if err != nil {
		return result, apierror.NewConflict("%w", err)
	}
	if err := sender.Send(ctx, message); err != nil {
		result.Failure = err.Error()
	}
	result.Delivered = result.Failure == ""
	return result, nil
}
