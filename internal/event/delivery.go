package event

import "time"

// The values of Delivery.Outcome.
const (
	DeliveryQueued    = "queued"
	DeliverySilenced  = "silenced"
	DeliverySucceeded = "delivered"
	// DeliverySkipped means that the receiver's protocol does not support the notification's type.
	DeliverySkipped = "skipped"
	// DeliveryFailed means that an attempt failed and a retry is scheduled.
	DeliveryFailed = "failed"
	// DeliveryAbandoned means that the notification was dead-lettered after a permanent failure or its last retry.
	DeliveryAbandoned = "given up"
)

// Delivery is a record of the history topic: one state transition of a notification.
type Delivery struct {
	Header
	Time           time.Time `json:"time"`
	Receiver       string    `json:"receiver"`
	NotificationID string    `json:"notice,omitempty"`
	Type           string    `json:"type"`
	Outcome        string    `json:"outcome"`
	// AttemptCount includes the attempt that this record describes.
	AttemptCount int `json:"attempts,omitempty"`
	// Detail is the error message of a failure, or the ID of a silence.
	Detail string `json:"detail,omitempty"`
	// CaseIDs is set for DeliveryQueued and DeliverySilenced. Later outcomes are joined by NotificationID.
	CaseIDs []string `json:"cases,omitempty"`
	// Subject and EventCounts describe silenced alerts that do not concern a case. EventCounts is keyed by alert ID.
	Subject     string           `json:"subject,omitempty"`
	EventCounts map[string]int64 `json:"event_counts,omitempty"`
}
