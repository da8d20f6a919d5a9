package receiver

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/retry"
)

// webhook implements the Standard Webhooks specification.
type webhook struct{ signingKey []byte }

func (w webhook) buildRequest(m *Message, now time.Time) request {
	r := request{body: event.Marshal(m), header: http.Header{}}
	timestamp := strconv.FormatInt(now.Unix(), 10)
	r.header.Set("webhook-id", m.ID)
	r.header.Set("webhook-timestamp", timestamp)
	if len(w.signingKey) > 0 {
		r.header.Set("webhook-signature", w.computeSignature(m.ID, timestamp, r.body))
	}
	return r
}

func (w webhook) computeSignature(id, timestamp string, body []byte) string {
	return "v1," + computeHMAC(w.signingKey, id+"."+timestamp+"."+string(body))
}

// checkResponse treats only a rejection of the message itself as permanent. A 401 or 404 is common during a deployment.
func (webhook) checkResponse(status int, _ []byte) error {
	switch status {
	case http.StatusBadRequest, http.StatusGone, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity:
		return retry.MarkPermanent(newStatusError(status))
	}
	if status/100 != 2 {
		return newStatusError(status)
	}
	return nil
}

// NewHeartbeatSender returns a function that posts one heartbeat to secretURL.
func NewHeartbeatSender(secretURL config.Secret) (func(context.Context) error, error) {
	secrets := new(secretResolver)
	sender := &httpSender{heartbeat{}, []*url.URL{secrets.resolveURL(secretURL)}, minRetryDelay}
	return func(ctx context.Context) error { return sender.Send(ctx, new(Message)) }, secrets.err
}

type heartbeat struct{}

func (heartbeat) buildRequest(_ *Message, now time.Time) request {
	return request{body: encodeJSON(jsonObject{"v": 1, "type": "heartbeat", "time": now.UTC()})}
}

func (heartbeat) checkResponse(status int, _ []byte) error { return checkStatus(status) }
